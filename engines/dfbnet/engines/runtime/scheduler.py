"""Decides which segment runs next, and for which rows. It touches no tensor."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

Item = TypeVar("Item")

# While there is new work, survivors wait at least this long for a fuller batch, in seconds.
MIN_WAIT = 0.002
# The share of a busy chain's time that may be lost to batches that are not full.
_MOST_WASTE = 0.08

# From a segment and a number of rows to the seconds that so small a launch wastes.
Waste: TypeAlias = Callable[[int, int], float]


@dataclass(slots=True)
class SegmentBatch(Generic[Item]):
    segment: int
    rows: list[Item]


class Scheduler(Generic[Item]):
    """An idle device is never kept waiting: if any row waits, there is a step.

    Full or overdue batches run first, deepest first. So a segment is launched only while less than
    a full batch waits for the next, which is what bounds the buffers. A batch is overdue once the
    time that it would waste is a small share of the time that it has waited.
    Only `add` and `unstarted` may be called from other threads.
    """

    def __init__(
        self,
        batches: Sequence[int],
        waste: Waste,
        min_wait: float = MIN_WAIT,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`batches` has each segment's largest batch size. The last segment's counts as full."""
        segments = len(batches)
        self._batches = batches
        self._full = batches[-1]
        self._waste = waste
        self._min_wait = min_wait
        # The later segments wait at the same time, and so share what may be lost.
        self._patience = (segments - 1) / _MOST_WASTE
        self._clock = clock
        self._deepest_first = range(segments - 1, 0, -1)
        # By the segment that the rows wait for.
        self._queues = [deque[Item]() for _ in batches]
        self._first_came = [0.0] * segments
        self._last_came = [0.0] * segments

    def add(self, rows: Iterable[Item], first: bool = False) -> None:
        (self._queues[0].extendleft if first else self._queues[0].extend)(rows)

    def unstarted(self) -> int:
        return len(self._queues[0])

    def next_step(self, is_busy: bool = False) -> SegmentBatch[Item] | None:
        """While the device `is_busy`, a batch that can still fill is left to do so."""
        segment = self._choose(is_busy)
        if segment is None:
            return None
        queue = self._queues[segment]
        count = min(len(queue), self._batches[segment])
        if count > self._full:
            # A power of two times a full batch, which needs no padding.
            count = self._full << (count // self._full).bit_length() - 1
        self._first_came[segment] = self._last_came[segment]
        return SegmentBatch(segment, [queue.popleft() for _ in range(count)])

    def advance(self, segment: int, survivors: list[Item]) -> None:
        """Queues the rows that did not leave at `segment`."""
        self._last_came[segment + 1] = now = self._clock()
        if not self._queues[segment + 1]:
            self._first_came[segment + 1] = now
        self._queues[segment + 1] += survivors

    def clear(self) -> list[Item]:
        """Removes and returns every waiting row."""
        return [queue.popleft() for queue in self._queues for _ in range(len(queue))]

    def _choose(self, is_busy: bool) -> int | None:
        shallowest = None
        for segment in self._deepest_first:
            if waiting := len(self._queues[segment]):
                if waiting >= self._full or self._is_overdue(segment, waiting):
                    return segment
                shallowest = segment
        if is_busy:
            return 0 if len(self._queues[0]) >= self._full else None
        # Shallow work first, since its survivors can still join the deeper batches.
        return 0 if self._queues[0] else shallowest

    def _is_overdue(self, segment: int, rows: int) -> bool:
        waited = self._clock() - self._first_came[segment]
        return waited >= self._min_wait and waited >= self._patience * self._waste(segment, rows)
