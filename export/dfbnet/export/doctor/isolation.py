"""Each check runs in a child process, since a GPU library can crash or hang."""

import logging
import math
from collections.abc import Callable
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from dfbnet.engines.child_process import ChildError, ChildProcess, reply
from dfbnet.engines.terminal import show_logs

Value = TypeVar("Value")
# A task that is given a function to send each of its results with. None is no result.
StreamingTask: TypeAlias = Callable[[Callable[[Value], None]], None]

_TIMEOUT_SECONDS = 600.0


class TaskTimeoutError(ChildError):
    pass


class TaskSkippedError(ChildError):
    """The machine lacks something that the task needs, which is no failure."""


def isolated(
    task: Callable[[], Value], timeout: float = _TIMEOUT_SECONDS, deadline: float = math.inf
) -> Value:
    """The task is killed after `timeout` seconds, or at the `deadline` by `monotonic`."""
    if (timeout := min(timeout, deadline - monotonic())) <= 0:
        raise TaskTimeoutError("the time was up")
    return _in_a_process(task, timeout)


def streamed(task: StreamingTask[Value], receive: Callable[[Value], None], timeout: float) -> None:
    """Passes on each result as it is sent. Any process that the task starts ends with it."""
    deadline = monotonic() + timeout
    with ChildProcess(_run, arguments=(task, True), single_threaded=False) as child:
        while (value := _next_message(child, deadline, timeout)) is not None:
            receive(value)


def _in_a_process(task: Callable[[], Value], timeout: float) -> Value:
    with ChildProcess(_run, arguments=(task, False), single_threaded=False) as child:
        value: Value = _next_message(child, monotonic() + timeout, timeout)
    return value


def _next_message(child: ChildProcess, deadline: float, timeout: float) -> Any:
    if (left := deadline - monotonic()) <= 0 or not child.link.poll(left):
        raise TaskTimeoutError(f"it was stopped after {timeout:.3g} s")
    return child.receive()


def _run(link: Connection, task: Callable[..., object], is_streaming: bool) -> None:
    show_logs(logging.WARNING)
    logging.getLogger(__package__).setLevel(logging.INFO)
    reply(link, task, *([link.send] if is_streaming else []))
