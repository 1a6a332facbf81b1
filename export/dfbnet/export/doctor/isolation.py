"""Each check runs in a process of its own, since a GPU library can crash or hang."""

import logging
import math
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from time import monotonic
from typing import TypeVar

from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.engines.terminal import show_logs

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 600.0
_EXIT_SECONDS = 10


class TaskError(DfbnetError):
    """The task raised, crashed or hung."""


class TaskTimeoutError(TaskError):
    pass


def isolated(
    task: Callable[[], Result], timeout: float = _TIMEOUT_SECONDS, deadline: float = math.inf
) -> Result:
    """It is stopped after `timeout` seconds, or at the `deadline` by `monotonic`."""
    if (timeout := min(timeout, deadline - monotonic())) <= 0:
        raise TaskTimeoutError("the time was up")
    return _in_a_process(task, timeout)


def _in_a_process(task: Callable[[], Result], timeout: float) -> Result:
    # Not a fork, which would inherit this process's threads and any CUDA state.
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(task, sender), daemon=True)
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise TaskTimeoutError(f"it was stopped after {timeout:.3g} s without a result")
        result: Result | TaskError = receiver.recv()
        process.join(_EXIT_SECONDS)
    except EOFError:
        process.join()
        code = process.exitcode or 0
        cause = signal.Signals(-code).name if code < 0 else f"status {code}"
        raise TaskError(f"its process crashed with {cause}") from None
    finally:
        process.kill()
        process.join()
        receiver.close()
    if isinstance(result, TaskError):
        raise result
    return result


def _work(task: Callable[[], object], sender: Connection) -> None:
    # What a library prints must not land in the report.
    os.dup2(2, 1)
    show_logs(logging.WARNING)
    try:
        sender.send(task())
    except DfbnetError as error:
        sender.send(TaskError(str(error)))
    except Exception as error:
        sender.send(TaskError(f"{type(error).__name__}: {first_line(error)}"))
