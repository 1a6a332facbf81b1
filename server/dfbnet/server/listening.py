"""A server's listening sockets, and the interpreter's settings for serving."""

import gc
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dfbnet.server.settings import Address

_SWITCH_SECONDS = 0.001
_YOUNG_OBJECTS = 20_000
_BACKLOG = 2048


def tune_interpreter() -> None:
    # Requests leave no cycles, and those in flight would trigger the collector all the time.
    gc.set_threshold(_YOUNG_OBJECTS)
    # The chain needs the GIL for a moment after each launch, and must not wait 5 ms for it.
    # Much shorter intervals starve the event loop under overload.
    sys.setswitchinterval(_SWITCH_SECONDS)


def free_port(host: str, port: int, **options: Any) -> int:
    """Raises if the port is in use. With SO_REUSEPORT, a socket would join its owner silently."""
    with _listen(host, port, **options) as alone:
        return int(alone.getsockname()[1])


def _listen(host: str, port: int, **options: Any) -> socket.socket:
    return socket.create_server((host, port), family=_family(host), backlog=_BACKLOG, **options)


@contextmanager
def listeners(address: Address) -> Iterator[list[socket.socket]]:
    """An HTTP socket for each worker, so that the kernel spreads connections evenly."""
    port = free_port(address.host, address.port)
    with ExitStack() as stack:
        if address.grpc_port:
            stack.enter_context(_claim(address.host, address.grpc_port))
        yield [
            stack.enter_context(_listen(address.host, port, reuse_port=True))
            for _ in range(address.workers or 1)
        ]


def _claim(host: str, port: int) -> socket.socket:
    """Makes `free_port` fail in any other server, even while no worker listens on the port."""
    # grpcio's socket for `::` takes IPv4 too.
    free_port(host, port, dualstack_ipv6=":" in host)
    claim = socket.socket(_family(host))
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        claim.setsockopt(socket.SOL_SOCKET, option, 1)
    claim.bind((host, port))
    # Two sockets that both have it may bind the same port, unless one listens.
    claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return claim


def grpc_target(address: Address) -> str:
    """The one address that HTTP binds. Given a name, grpcio would bind any of several."""
    host = address.host
    return _with_port(host if ":" in host else socket.gethostbyname(host), address.grpc_port)


def url_of(listener: socket.socket) -> str:
    return f"http://{_with_port(*listener.getsockname()[:2])}"


def _with_port(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
