"""The one way to run a function in another process, which ends when this one does."""

import logging
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import Any, Self, TypeAlias

from dfbnet.engines.errors import DfbnetError, first_line

log = logging.getLogger(__name__)

# A "module:name" string saves the parent from importing the module.
Function: TypeAlias = Callable[..., object] | str

# What a link raises once the process at its other end is gone. That may be in mid-message.
LINK_ERRORS = (EOFError, OSError)


class ChildError(DfbnetError):
    """A child's function raised, or its process ended without a reply."""


class ChildProcess:
    def __init__(
        self,
        function: Function,
        *descriptors: int,
        arguments: Sequence[object] = (),
        single_threaded: bool = True,
        seconds_to_stop: float = 0,
    ) -> None:
        """Calls `function(link, *arguments, *descriptors)`. The descriptors keep their numbers.

        When `stop` is called or this process dies, the child and its own children are killed.
        With `seconds_to_stop`, the child first gets SIGTERM, and that long to end by itself.
        """
        self._seconds_to_stop = seconds_to_stop
        call = pickle.dumps((*arguments, *descriptors))
        name = function if isinstance(function, str) else _name_of(function)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment.pop("DFBNET_API_KEY", None)
        if single_threaded:
            # NumPy and OpenCV would each start a thread for every core, in every child.
            environment |= {"OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
        self.link, theirs = Pipe()
        with theirs:
            # Not `multiprocessing`, which would run the caller's script again.
            code = f"from {__name__} import main; main{name, theirs.fileno(), seconds_to_stop}"
            self._process = subprocess.Popen(
                # -P: the child imports from this process's path, and not from the working folder.
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *descriptors),
                env=environment,
                # Ctrl-C is for this process, which then ends the others.
                process_group=0,
            )
        self.pid = self._process.pid
        # Not on the command line, which any user can read. A dead child shows at the next use.
        with suppress(*LINK_ERRORS):
            self.link.send_bytes(call)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def receive(self) -> Any:
        """The child's next message, which is raised if it is an exception."""
        try:
            message = self.link.recv()
        except LINK_ERRORS:
            raise ChildError(f"its process {describe_exit(self.stop())}") from None
        if isinstance(message, Exception):
            raise message
        return message

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """From any thread. The one that uses the link then finds it broken."""
        # Once the status has been collected, another process may have the id.
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def stop(self) -> int:
        """Returns the child's exit status."""
        self.link.close()
        if self._seconds_to_stop:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._seconds_to_stop)
        self.kill()
        return self._process.wait()


def describe_exit(status: int) -> str:
    if status < 0:
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-status).name}"
    return f"ended with status {status}"


def reply(link: Connection, function: Function, *arguments: object) -> None:
    """In a child: sends the result of a call, or its error, for the parent to `receive`."""
    # What a library prints must not land in the parent's output.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    # Any other class of error might make the parent import PyTorch.
    try:
        outcome = (resolve_name(function) if isinstance(function, str) else function)(*arguments)
    except ChildError as error:
        outcome = error.bare()
    except Exception as error:
        outcome = ChildError(explain(error))
    link.send(outcome)


def explain(error: Exception) -> str:
    """One line for the parent to report. A bug's traceback goes to the log."""
    if isinstance(error, DfbnetError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "it ran out of memory"
    if isinstance(error, ModuleNotFoundError):
        return f"it needs {error.name}, which a serving-only install lacks; use the full install"
    log.error("Unexpected error", exc_info=error)
    return f"{type(error).__name__}: {first_line(error)}"


def main(function: str, link_descriptor: int, seconds_to_stop: float) -> None:
    """The child's entry point."""
    watched = (link_descriptor, seconds_to_stop)
    threading.Thread(target=_end_on_hang_up, args=watched, daemon=True).start()
    # A copy, so that the parent finds the link closed only once the exit status is settled.
    link = Connection(os.dup(link_descriptor))
    with suppress(EOFError, ConnectionError):
        arguments = link.recv()
        resolve_name(function)(link, *arguments)
    # At once, and not after the reads that still wait for storage.
    os._exit(0)


def _name_of(function: Callable[..., object]) -> str:
    return f"{function.__module__}:{function.__qualname__}"


def _end_on_hang_up(link_descriptor: int, seconds_to_stop: float) -> None:
    """A child that waits for storage, or trains a network, would not notice for minutes."""
    poller = select.poll()
    poller.register(link_descriptor, select.POLLHUP)
    poller.poll()
    if seconds_to_stop:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(seconds_to_stop)
    os.killpg(os.getpid(), signal.SIGKILL)
