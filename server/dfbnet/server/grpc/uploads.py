"""Bounds the memory of messages that are still arriving.

grpcio shows nothing of a message, not even its size, until all of it is in memory. A call buffers
one flow-control window until it is read, and from then on may hold a message of the largest size.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import monotonic

import psutil

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.errors import OverloadedError, UploadTimeoutError
from dfbnet.server.core.waiting import resolve

_TICK_SECONDS = 0.05
# This many uploads may begin together, whatever the queue holds.
_NEW_UPLOADS = 2
# This many streams may always wait for a message.
_FEW_STREAMS = 4
# After streams have taken too much memory, their number stays at a few for this long. Freed memory
# may stay in the process, so a baseline that was taken at once would keep rising.
_BASELINE_SECONDS = 60


class Upload:
    """One call's wait for one message."""

    def __init__(self, peer: str, read: Callable[[], Awaitable[object]]) -> None:
        # The client's address and port, which name its connection.
        self.peer = peer
        self._read = read
        self.queued_at = self.started_at = monotonic()
        # What `read` returned, or the error that ends the wait.
        self.outcome = asyncio.Future[object]()

    def start(self) -> None:
        """Reads in a task that nothing cancels: grpcio leaks a message whose read was cancelled."""
        self.started_at, self._task = monotonic(), asyncio.create_task(self._deliver())

    def interrupt(self, reason: DfbnetError) -> None:
        resolve(self.outcome, reason)

    async def _deliver(self) -> None:
        try:
            resolve(self.outcome, await self._read())
        except Exception as error:
            resolve(self.outcome, error)


class UploadSlots:
    """A unary call reads only while it holds a slot. A slow one loses it if others wait.

    `backlog` is how many slots' worth of memory the queue holds. That many slots are filled only
    slowly, so that the queue and the uploads do not peak together.
    """

    def __init__(
        self,
        count: int,
        turn_seconds: float,
        timeout: float,
        backlog: Callable[[], float] = lambda: 0,
    ) -> None:
        self._count, self._backlog = count, backlog
        self._turn_seconds, self._timeout = turn_seconds, timeout
        # Both are oldest first.
        self._reading: list[Upload] = []
        self._waiting: list[Upload] = []
        self._tick: asyncio.Handle | None = None

    @property
    def in_use(self) -> int:
        return len(self._reading)

    @contextmanager
    def queued(self, upload: Upload) -> Iterator[None]:
        self._waiting.append(upload)
        self._fill_slots()
        self._tick = self._tick or _after_a_tick(self._evict)
        try:
            yield
        finally:
            (self._reading if upload in self._reading else self._waiting).remove(upload)
            self._fill_slots()

    def _evict(self) -> None:
        now, uploads = monotonic(), self._reading + self._waiting
        self._tick = _after_a_tick(self._evict) if uploads else None
        for upload in uploads:
            if now - upload.queued_at > self._timeout:
                late = f"the message did not arrive within {self._timeout:g} s"
                upload.interrupt(UploadTimeoutError(late))
        self._fill_slots()
        # No upload is ended for a call that only waits for the backlog.
        if self._is_held_back():
            return
        # The oldest quarter are exempt, so that some uploads finish even on a congested link.
        for upload in self._reading[self._count // 4 :][: len(self._waiting)]:
            if now - upload.started_at > self._turn_seconds:
                advice = f"send it within {self._turn_seconds:g} s, or try again shortly"
                upload.interrupt(OverloadedError(f"other uploads wait for this one; {advice}"))

    def _fill_slots(self) -> None:
        """The newest call of the connection with the fewest slots goes first."""
        while self._waiting and (free := self._count - len(self._reading)):
            if self._is_held_back():
                return
            # A crowd of stalled uploads never gets the last slot, which new calls pass through.
            earliest = monotonic() - self._turn_seconds / 2 if free == 1 else -math.inf
            eligible = [upload for upload in reversed(self._waiting) if upload.queued_at > earliest]
            if not eligible:
                return
            holders = [upload.peer for upload in self._reading]
            upload = min(eligible, key=lambda upload: holders.count(upload.peer))
            self._waiting.remove(upload)
            self._reading.append(upload)
            upload.start()

    def _is_held_back(self) -> bool:
        """Only uploads that have just begun hold others back, so stalled ones block no one."""
        recently = monotonic() - self._turn_seconds / 3
        new = sum(upload.started_at > recently for upload in self._reading)
        return 0 < self._count - len(self._reading) <= self._backlog() and new >= _NEW_UPLOADS


class StreamUploads:
    """An idle stream looks like a stalled upload, and must not lose its place to one.

    So streams take no slots. While more than a few wait, the process may grow by `growth` bytes,
    plus the peak of `accounted`, which other limits bound. Past that, only the newest few are kept.
    """

    def __init__(self, growth: float, accounted: Callable[[], float]) -> None:
        self._growth, self._accounted = growth, accounted
        self._process = psutil.Process()
        self._baseline = self._peak_accounted = 0.0
        # Set once the limit has been passed: when to take a new baseline.
        self._baseline_expires: float | None = None
        # Oldest first.
        self._reading: list[Upload] = []
        self._tick: asyncio.Handle | None = None

    @contextmanager
    def queued(self, upload: Upload) -> Iterator[None]:
        self._reading.append(upload)
        upload.start()
        try:
            if len(self._reading) > _FEW_STREAMS and not self._tick:
                self._evict()
            yield
        finally:
            self._reading.remove(upload)

    def interrupt(self, reason: str, keep: int = 0) -> None:
        for upload in self._reading[::-1][keep:]:
            upload.interrupt(OverloadedError(f"{reason}; open a new stream"))

    def _evict(self) -> None:
        now, expires = monotonic(), self._baseline_expires
        needs_baseline = now > expires if expires else not self._tick
        self._tick = _after_a_tick(self._evict) if len(self._reading) > _FEW_STREAMS else None
        size = self._process.memory_info().rss
        self._peak_accounted = max(self._peak_accounted, self._accounted())
        if needs_baseline:
            self._baseline, self._peak_accounted, self._baseline_expires = size, 0, None
        elif expires or size > self._baseline + self._growth + self._peak_accounted:
            self._baseline_expires = expires or now + _BASELINE_SECONDS
            self.interrupt("unfinished messages take too much memory", keep=_FEW_STREAMS)


def _after_a_tick(evict: Callable[[], None]) -> asyncio.Handle:
    return asyncio.get_running_loop().call_later(_TICK_SECONDS, evict)
