"""A process that works for this one, and ends with it, however that ends."""

import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name

# What a link raises once the process at its other end is gone. That may be in mid-message.
LINK_ERRORS = (EOFError, OSError)


class ChildProcess:
    def __init__(self, serve: Callable[..., None], *descriptors: int) -> None:
        """It calls `serve(link, *descriptors)`, and has these files open under the same numbers."""
        self.link, theirs = Pipe()
        arguments = f"{serve.__module__}:{serve.__name__}", theirs.fileno(), *descriptors
        # Not by `multiprocessing`, which would run the caller's own script again.
        command = [sys.executable, "-P", "-c", f"from {__name__} import main; main{arguments}"]
        # NumPy and OpenCV would each start a thread for every core, in every child.
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        settings["OPENCV_FOR_THREADS_NUM"] = "1"
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *descriptors),
                env=os.environ | settings,
                # Ctrl-C is for this process, which then ends the others.
                process_group=0,
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """From any thread. The one that uses the link then finds it broken."""
        self._process.kill()

    def stop(self) -> int:
        """Returns its exit status."""
        self.link.close()
        return self._process.wait()


def main(serve: str, link_descriptor: int, *descriptors: int) -> None:
    """A child's whole life."""
    threading.Thread(target=_exit_on_hang_up, args=[link_descriptor], daemon=True).start()
    link = Connection(link_descriptor)
    with suppress(EOFError, ConnectionError):
        resolve_name(serve)(link, *descriptors)
    # At once, and not after the reads that still wait for storage.
    os._exit(0)


def _exit_on_hang_up(link_descriptor: int) -> None:
    """A child that waits for storage, or scans a long archive, would not notice for minutes."""
    poller = select.poll()
    poller.register(link_descriptor, select.POLLHUP)
    poller.poll()
    os._exit(0)
