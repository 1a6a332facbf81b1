"""Each check runs in a child process, since a GPU library can crash or hang."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from dfbnet.engines.child_process import ChildError, ChildProcess, reply
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.terminal import show_logs

Value = TypeVar("Value")
# A task that is given a function to send each of its results with. None is no result.
StreamingTask: TypeAlias = Callable[[Callable[[Value], None]], None]

_TIMEOUT_SECONDS, _POLL_SECONDS = 600.0, 0.1
# An export can take 2 GB, and a check holds a CUDA context.
_MAX_PROCESSES = 8


class TaskTimeoutError(ChildError):
    pass


class TaskSkippedError(ChildError):
    """The machine lacks something that the task needs, which is no failure."""


def processes_at_once() -> int:
    return min(usable_cores(), _MAX_PROCESSES)


class TaskPool(ThreadPoolExecutor):
    """Threads whose `isolated` tasks are all killed after `seconds`, or when the pool is left."""

    def __init__(self, seconds: float = math.inf) -> None:
        super().__init__(processes_at_once())
        self._deadline = monotonic() + seconds

    def __exit__(self, *_: object) -> None:
        # Ctrl-C and SIGTERM reach no child, and must not wait for one.
        self._deadline = -math.inf
        self.shutdown(cancel_futures=True)

    def is_time_up(self) -> bool:
        return monotonic() >= self._deadline

    def isolated(self, task: Callable[[], Value], timeout: float = _TIMEOUT_SECONDS) -> Value:
        if self.is_time_up():
            raise TaskTimeoutError("the time was up")
        deadline = monotonic() + timeout
        with ChildProcess(_run, arguments=(task, False), single_threaded=False) as child:
            value: Value = _next_message(child, lambda: min(deadline, self._deadline), timeout)
        return value


def streamed(task: StreamingTask[Value], receive: Callable[[Value], None], timeout: float) -> None:
    """Passes on each result as it is sent. Any process that the task starts ends with it."""
    deadline = monotonic() + timeout
    with ChildProcess(_run, arguments=(task, True), single_threaded=False) as child:
        while (value := _next_message(child, lambda: deadline, timeout)) is not None:
            receive(value)


def _next_message(child: ChildProcess, deadline: Callable[[], float], timeout: float) -> Any:
    while monotonic() < deadline():
        if child.link.poll(_POLL_SECONDS):
            return child.receive()
    raise TaskTimeoutError(f"it was stopped after {timeout:.3g} s")


def _run(link: Connection, task: Callable[..., object], is_streaming: bool) -> None:
    show_logs(logging.WARNING)
    logging.getLogger(__package__).setLevel(logging.INFO)
    reply(link, task, *([link.send] if is_streaming else []))
