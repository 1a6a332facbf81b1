"""Child processes that are lent out one at a time, and replaced when they die."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

from dfbnet.engines.child_process import ChildProcess
from dfbnet.engines.errors import DfbnetError, shortage


class ChildPool:
    """Threads may share it.

    In a library's process pool, one crash fails every task, and children outlive a killed parent.
    """

    def __init__(
        self, serve: Callable[..., None], *descriptors: int, arguments: Sequence[object] = ()
    ) -> None:
        self._start = partial(ChildProcess, serve, *descriptors, arguments=arguments)
        self._idle: list[ChildProcess] = []
        self._busy: set[ChildProcess] = set()
        self._closed = False
        self._lock = threading.Lock()

    def take(self) -> tuple[ChildProcess, bool]:
        """A child, and whether it has just been started. The caller must `release` it."""
        with self._lock:
            if self._closed:
                raise DfbnetError("the processes that read and decode images are closed")
            while self._idle and not self._idle[-1].is_alive():
                self._idle.pop().stop()
            try:
                is_new = not self._idle
                child = self._start() if is_new else self._idle.pop()
            except OSError as error:
                raise shortage(error) or error from None
            self._busy.add(child)
        return child, is_new

    def release(self, child: ChildProcess) -> None:
        with self._lock:
            self._busy.remove(child)
            if self._closed:
                child.stop()
            else:
                self._idle.append(child)

    def close(self) -> None:
        """Kills every child. A thread that is using one finds its link broken."""
        with self._lock:
            self._closed = True
            for child in (*self._busy, *self._idle):
                child.kill()
            while self._idle:
                self._idle.pop().stop()
