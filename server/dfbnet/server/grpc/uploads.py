"""Bounds the memory of messages that are still arriving.

grpcio shows nothing of a message, not even its size, until all of it is in memory. A call buffers
one flow-control window until it is read, and from then on may hold a message of the largest size.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic

import psutil

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.errors import OverloadedError

_TICK_SECONDS = 0.05
# This many streams may always wait for a message.
_FEW_STREAMS = 4
# Freed memory stays in the process, so a baseline that was taken at once would keep rising.
_BASELINE_SECONDS = 60


@dataclass(eq=False, slots=True)
class Upload:
    """One call's wait for one message."""

    # The client's address and port, which name its connection.
    peer: str
    interrupt: Callable[[DfbnetError], None]
    # When it began to wait for a slot, and then when it got one.
    since: float = field(default_factory=monotonic)
    may_read: asyncio.Future[None] = field(default_factory=asyncio.Future)


class UploadSlots:
    """A unary call reads only while it holds a slot. A slow one loses it if others wait."""

    def __init__(self, count: int, turn_seconds: float) -> None:
        self._count = count
        self._turn_seconds = turn_seconds
        # Both are oldest first.
        self._reading: list[Upload] = []
        self._waiting: list[Upload] = []

    @property
    def in_use(self) -> int:
        return len(self._reading)

    @contextmanager
    def queued(self, upload: Upload) -> Iterator[None]:
        self._waiting.append(upload)
        self._fill_slots()
        try:
            yield
        finally:
            (self._reading if upload.may_read.done() else self._waiting).remove(upload)
            self._fill_slots()

    def evict(self) -> None:
        """The oldest quarter are exempt, so that some uploads finish even on a congested link."""
        for upload in self._reading[self._count // 4 :][: len(self._waiting)]:
            if monotonic() - upload.since > self._turn_seconds:
                advice = f"send it within {self._turn_seconds:g} s, or try again shortly"
                upload.interrupt(OverloadedError(f"other uploads wait for this one; {advice}"))

    def _fill_slots(self) -> None:
        """The newest call of the connection with the fewest slots goes first."""
        while self._waiting and (free := self._count - len(self._reading)):
            held = Counter(upload.peer for upload in self._reading)
            # A backlog of stalled uploads never gets the last slot, which new calls pass through.
            earliest = monotonic() - self._turn_seconds / 2 if free == 1 else -math.inf
            eligible = [upload for upload in reversed(self._waiting) if upload.since > earliest]
            if not eligible:
                return
            upload = min(eligible, key=lambda upload: held[upload.peer])
            self._waiting.remove(upload)
            self._reading.append(upload)
            upload.since = monotonic()
            upload.may_read.set_result(None)


class StreamUploads:
    """An idle stream looks like a stalled upload, and must not lose its place to one.

    So streams take no slots. While more than a few wait, the process may grow by `growth` bytes,
    plus the peak of `accounted`, which other limits bound. Past that, only the newest few are kept.
    """

    def __init__(self, growth: float, accounted: Callable[[], float]) -> None:
        self._growth, self._accounted = growth, accounted
        self._process = psutil.Process()
        self._baseline, self._peak_accounted = self._process.memory_info().rss, 0.0
        # Set once the limit has been passed: when to take a new baseline.
        self._baseline_expires: float | None = None
        # Oldest first.
        self._reading: list[Upload] = []

    @contextmanager
    def queued(self, upload: Upload) -> Iterator[None]:
        self._reading.append(upload)
        upload.may_read.set_result(None)
        try:
            yield
        finally:
            self._reading.remove(upload)

    def evict(self) -> None:
        size, now, expires = self._process.memory_info().rss, monotonic(), self._baseline_expires
        self._peak_accounted = max(self._peak_accounted, self._accounted())
        is_due = now > expires if expires else len(self._reading) <= _FEW_STREAMS
        if is_due:
            self._baseline, self._peak_accounted, self._baseline_expires = size, 0, None
        elif size > self._baseline + self._growth + self._peak_accounted:
            self._baseline_expires = expires or now + _BASELINE_SECONDS
            self.interrupt("unfinished messages take too much memory", keep=_FEW_STREAMS)

    def interrupt(self, reason: str, keep: int = 0) -> None:
        for upload in self._reading[::-1][keep:]:
            upload.interrupt(OverloadedError(f"{reason}; open a new stream"))


async def keep_evicting(*uploads: UploadSlots | StreamUploads) -> None:
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        for each in uploads:
            each.evict()
