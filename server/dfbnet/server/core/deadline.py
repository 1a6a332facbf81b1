"""Ends a request's work at its deadline, or when its caller leaves."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from dfbnet.server.core.errors import ClientGoneError, DeadlineError

Value = TypeVar("Value")
# Returns true once the caller no longer waits.
CallerLeft: TypeAlias = Callable[[], Awaitable[bool]]

# Most answers come sooner, and so pay for one timer, and for no task that watches the caller.
_WATCH_AFTER_SECONDS = 0.25


async def within_deadline(
    work: Awaitable[Value], seconds: float, caller_left: CallerLeft | None
) -> Value:
    loop, timeout, has_left = asyncio.get_running_loop(), asyncio.timeout(None), False
    deadline = loop.time() + seconds
    watcher: asyncio.Handle | asyncio.Task[None]

    async def watch() -> None:
        nonlocal has_left
        if caller_left and await caller_left() and not timeout.expired():
            has_left = True
            timeout.reschedule(0)

    def start_watching() -> None:
        nonlocal watcher
        timeout.reschedule(deadline)
        watcher = loop.create_task(watch())

    watcher = loop.call_later(min(seconds, _WATCH_AFTER_SECONDS), start_watching)
    try:
        async with timeout:
            return await work
    except TimeoutError:
        if has_left:
            raise ClientGoneError("the client left before its answer") from None
        raise DeadlineError(f"no answer within the deadline of {seconds:g} s") from None
    finally:
        watcher.cancel()
