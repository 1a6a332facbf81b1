"""How a request waits for other threads, and what cuts that short."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.errors import ClientGoneError, DeadlineError

Value = TypeVar("Value")
# Returns true once the caller no longer waits.
CallerLeft: TypeAlias = Callable[[], Awaitable[bool]]

# In seconds. A request is watched from its second tick. Most answers come sooner, and are spared
# the cost of a timer, and of a task that waits for the caller to leave.
_TICK = 0.125


def call_from_thread(loop: asyncio.AbstractEventLoop, *call: Any) -> None:
    """Cancelled work may end after the loop has closed."""
    if not loop.is_closed():
        loop.call_soon_threadsafe(*call)


def resolve(future: asyncio.Future[Value], value: Value) -> None:
    """The first value stands, and a future that was cancelled takes none."""
    if not future.done():
        future.set_result(value)


class Watchdog:
    """One timer for all the deadlines that are still far off."""

    def __init__(self) -> None:
        self._new: set[Deadline] = set()
        self._older: set[Deadline] = set()
        self._is_ticking = False

    def add(self, deadline: "Deadline") -> None:
        self._new.add(deadline)
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK, self._tick)

    def remove(self, deadline: "Deadline") -> None:
        self._new.discard(deadline)
        self._older.discard(deadline)

    def _tick(self) -> None:
        for deadline in self._older:
            deadline.start_watching()
        self._older, self._new = self._new, set()
        self._is_ticking = bool(self._older)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(_TICK, self._tick)


class Deadline:
    """As `asyncio.timeout`, but cheaper, and it also ends its block when the caller leaves."""

    def __init__(self, watchdog: Watchdog, seconds: float, caller_left: CallerLeft | None) -> None:
        self._watchdog = watchdog
        self._seconds = seconds
        self._caller_left = caller_left
        self._watchers: list[asyncio.Handle | asyncio.Task[None]] = []
        self._reason: DfbnetError | None = None

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task, self._expiry = task, monotonic() + self._seconds
        if self._seconds > 2 * _TICK:
            self._watchdog.add(self)
        else:
            self.start_watching()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watchdog.remove(self)
        while self._watchers:
            self._watchers.pop().cancel()
        if self._reason and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise self._reason.bare() from None

    def start_watching(self) -> None:
        loop = asyncio.get_running_loop()
        expired = DeadlineError(f"no answer within the deadline of {self._seconds:g} s")
        self._watchers.append(loop.call_later(self._expiry - monotonic(), self._end, expired))
        if self._caller_left:
            self._watchers.append(loop.create_task(self._watch(self._caller_left)))

    async def _watch(self, caller_left: CallerLeft) -> None:
        if await caller_left():
            self._end(ClientGoneError("the client left before its answer"))

    def _end(self, reason: DfbnetError) -> None:
        if not self._reason:
            self._reason = reason
            self._task.cancel()
