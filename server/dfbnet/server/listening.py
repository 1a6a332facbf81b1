"""The sockets of a server, and how the interpreter is set up to serve them."""

import gc
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from dfbnet.server.settings import Address

_SWITCH_SECONDS = 0.001
_YOUNG_OBJECTS = 20_000
_BACKLOG = 2048


def tune_interpreter() -> None:
    # Requests leave no cycles, and those in flight would trigger the collector all the time.
    gc.set_threshold(_YOUNG_OBJECTS)
    # The chain needs the GIL for a moment after each launch, and must not wait 5 ms for it.
    # Much shorter turns starve the event loop under overload.
    sys.setswitchinterval(_SWITCH_SECONDS)


def free_port(host: str, port: int) -> int:
    """Raises if it is taken. Sockets that share a port would join another server's in silence."""
    with socket.create_server((host, port), family=_family(host)) as alone:
        return int(alone.getsockname()[1])


@contextmanager
def listeners(address: Address) -> Iterator[list[socket.socket]]:
    """One for each worker, so that the kernel deals connections out evenly."""
    place = (address.host, free_port(address.host, address.port))
    listen = partial(socket.create_server, family=_family(address.host), backlog=_BACKLOG)
    with ExitStack() as stack:
        yield [
            stack.enter_context(listen(place, reuse_port=True)) for _ in range(address.workers or 1)
        ]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if _family(host) == socket.AF_INET6 else f"{host}:{port}"


def url_of(listener: socket.socket) -> str:
    return f"http://{host_and_port(*listener.getsockname()[:2])}"


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
