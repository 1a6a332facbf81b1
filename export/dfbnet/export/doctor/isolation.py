"""Each check runs in a process of its own, since a GPU library can crash or hang."""

import logging
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.engines.terminal import show_logs

Result = TypeVar("Result")
# It is given a function to send each result with.
Sender: TypeAlias = Callable[[Callable[[Result], None]], None]

_TIMEOUT_SECONDS = 600.0
_EXIT_SECONDS = 10


class TaskError(DfbnetError):
    """The task raised, crashed or hung."""


class TaskTimeoutError(TaskError):
    pass


class TaskSkippedError(TaskError):
    """The machine lacks something that the task needs, which is no fault."""


def isolated(
    task: Callable[[], Result], timeout: float = _TIMEOUT_SECONDS, deadline: float = math.inf
) -> Result:
    """It is stopped after `timeout` seconds, or at the `deadline` by `monotonic`."""
    if (timeout := min(timeout, deadline - monotonic())) <= 0:
        raise TaskTimeoutError("the time was up")
    return _in_a_process(task, timeout)


def streamed(task: Sender[Result], receive: Callable[[Result], None], timeout: float) -> None:
    """Hands on each result as it is sent. Whatever processes the task starts end with it."""
    _supervise(partial(_as_a_group, task), receive, timeout, leads_a_group=True)


def _in_a_process(task: Callable[[], Result], timeout: float) -> Result:
    results: list[Result] = []
    _supervise(partial(_send_result, task), results.append, timeout, leads_a_group=False)
    return results[0]


def _supervise(
    task: Sender[Any], receive: Callable[[Any], None], timeout: float, leads_a_group: bool
) -> None:
    # Not a fork, which would inherit this process's threads and any CUDA state.
    context, deadline = multiprocessing.get_context("spawn"), monotonic() + timeout
    receiver, sender = context.Pipe(duplex=False)
    # A daemon may start no pool of its own.
    process = context.Process(target=_work, args=(task, sender), daemon=not leads_a_group)
    process.start()
    sender.close()
    try:
        while True:
            if (left := deadline - monotonic()) <= 0 or not receiver.poll(left):
                raise TaskTimeoutError(f"it was stopped after {timeout:.3g} s")
            is_last, message = receiver.recv()
            if is_last:
                break
            receive(message)
        process.join(min(_EXIT_SECONDS, deadline - monotonic()))
    except EOFError:
        process.join(_EXIT_SECONDS)
        code = process.exitcode or 0
        cause = signal.Signals(-code).name if code < 0 else f"status {code}"
        raise TaskError(f"its process crashed with {cause}") from None
    finally:
        process.kill()
        if leads_a_group and process.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.join()
        receiver.close()
    if message:
        raise message


def _send_result(task: Callable[[], Result], send: Callable[[Result], None]) -> None:
    send(task())


def _as_a_group(task: Sender[Result], send: Callable[[Result], None]) -> None:
    os.setsid()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    task(send)


def _end_with_the_parent() -> None:
    """A parent that is killed outright could not stop a server that holds the GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(os.getpid(), signal.SIGKILL)


def _work(task: Sender[Any], sender: Connection) -> None:
    # What a library prints must not land in the report.
    os.dup2(2, 1)
    show_logs(logging.WARNING)
    logging.getLogger(__package__).setLevel(logging.INFO)
    failure = None
    try:
        task(lambda result: sender.send((False, result)))
    except TaskError as error:
        failure = error.bare()
    except DfbnetError as error:
        failure = TaskError(str(error))
    except Exception as error:
        failure = TaskError(f"{type(error).__name__}: {first_line(error)}")
    sender.send((True, failure))
