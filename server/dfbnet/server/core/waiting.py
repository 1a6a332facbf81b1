"""How a request waits for other threads, and what cuts that short."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.errors import ClientGoneError, DeadlineError

Value = TypeVar("Value")
# Returns true once the caller no longer waits.
CallerLeft: TypeAlias = Callable[[], Awaitable[bool]]

# In seconds. Most answers come sooner, and are spared the cost of a task that watches the caller.
_UNWATCHED = 0.05


def resolve_from_thread(future: asyncio.Future[Value], value: Value) -> None:
    """The first value stands, and a future that was cancelled takes none."""
    if not (loop := future.get_loop()).is_closed():
        loop.call_soon_threadsafe(_resolve, future, value)


def _resolve(future: asyncio.Future[Value], value: Value) -> None:
    if not future.done():
        future.set_result(value)


class Deadline:
    """As `asyncio.timeout`, but it also ends its block when the caller leaves."""

    def __init__(self, seconds: float, caller_left: CallerLeft | None) -> None:
        self._seconds = seconds
        self._caller_left = caller_left
        self._reason: DfbnetError | None = None

    def __enter__(self) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        self._task, self._expiry = task, loop.time() + self._seconds
        self._watchers: list[asyncio.Handle | asyncio.Task[None]] = [
            loop.call_later(min(_UNWATCHED, self._seconds), self._start_watching)
        ]

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        while self._watchers:
            self._watchers.pop().cancel()
        if self._reason and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise self._reason.bare() from None

    def _start_watching(self) -> None:
        loop = asyncio.get_running_loop()
        expired = DeadlineError(f"no answer within the deadline of {self._seconds:g} s")
        self._watchers.append(loop.call_at(self._expiry, self._end, expired))
        if self._caller_left:
            self._watchers.append(loop.create_task(self._watch(self._caller_left)))

    async def _watch(self, caller_left: CallerLeft) -> None:
        if await caller_left():
            self._end(ClientGoneError("the client left before its answer"))

    def _end(self, reason: DfbnetError) -> None:
        if not self._reason:
            self._reason = reason
            self._task.cancel()
