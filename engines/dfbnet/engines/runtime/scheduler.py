"""Decides which segment runs next, and for which rows. It touches no tensor."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

Item = TypeVar("Item")

# While there is new work, survivors wait at least this long for a fuller batch, in seconds.
MIN_WAIT = 0.002
# The share of a busy chain's time that may be lost to batches that are not full.
_MOST_WASTE = 0.08

# Given a segment and a number of rows: their launch's seconds, beyond their share of a full one.
Waste: TypeAlias = Callable[[int, int], float]

_NO_SLOTS = range(0)


@dataclass(slots=True)
class SegmentBatch(Generic[Item]):
    segment: int
    # In the order of the segment's input buffer.
    rows: list[Item]
    # The last rows come from these slots of the segment's pool. The others are in place.
    unpark: range
    # Rows that still lie in the segment's output buffer must first move to these slots.
    park: range


class Scheduler(Generic[Item]):
    """Work is never held back: if any row waits, there is a step.

    Full or overdue batches run first, deepest first. So fewer than `max_batch` rows wait for a
    segment whenever the one before it runs, which is what bounds the pools. A batch is overdue
    once the time that it would waste is a small share of the time that it has waited.
    Only `add` and `unstarted` may be called from other threads.
    """

    def __init__(
        self,
        segments: int,
        max_batch: int,
        waste: Waste,
        min_wait: float = MIN_WAIT,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._max_batch = max_batch
        self._waste = waste
        self._min_wait = min_wait
        # The later segments wait at the same time, and so share what may be lost.
        self._patience = (segments - 1) / _MOST_WASTE
        self._clock = clock
        self._deepest_first = range(segments - 1, 0, -1)
        self._new: deque[Item] = deque()
        # By the segment that the rows wait for. The entry past the last stays empty.
        self._in_place: list[list[Item]] = [[] for _ in range(segments + 1)]
        self._parked: list[list[Item]] = [[] for _ in range(segments + 1)]
        self._waiting_since = [0.0] * segments

    def add(self, rows: Iterable[Item]) -> None:
        self._new.extend(rows)

    def unstarted(self) -> int:
        return len(self._new)

    def next_step(self) -> SegmentBatch[Item] | None:
        segment = self._choose()
        if segment is None:
            return None
        unpark = park = _NO_SLOTS
        if segment == 0:
            rows = [self._new.popleft() for _ in range(min(len(self._new), self._max_batch))]
        else:
            rows, self._in_place[segment] = self._in_place[segment], []
            if pool := self._parked[segment]:
                unpark = range(max(0, len(pool) + len(rows) - self._max_batch), len(pool))
                rows += pool[unpark.start :]
                del pool[unpark.start :]
        if in_the_way := self._in_place[segment + 1]:
            pool = self._parked[segment + 1]
            park = range(len(pool), len(pool) + len(in_the_way))
            pool += in_the_way
            in_the_way.clear()
        return SegmentBatch(segment, rows, unpark, park)

    def upcoming(self, skip: int, count: int) -> list[Item]:
        """Rows that wait for the first segment, in the order in which they will be taken."""
        # By index, since an iterator would not survive an `add`.
        return [self._new[index] for index in range(skip, min(skip + count, len(self._new)))]

    def advance(self, segment: int, survivors: list[Item]) -> None:
        """Queues the rows that `segment` left at the front of its output buffer."""
        if not self._parked[segment + 1]:
            self._waiting_since[segment + 1] = self._clock()
        self._in_place[segment + 1] = survivors

    def clear(self) -> list[Item]:
        """Removes and returns every waiting row."""
        rows = [self._new.popleft() for _ in range(len(self._new))]
        for queue in (*self._in_place, *self._parked):
            rows += queue
            queue.clear()
        return rows

    def _choose(self) -> int | None:
        shallowest = None
        for segment in self._deepest_first:
            if waiting := len(self._in_place[segment]) + len(self._parked[segment]):
                if waiting >= self._max_batch or self._is_overdue(segment, waiting):
                    return segment
                shallowest = segment
        # Shallow work first, since its survivors can still join the deeper batches.
        return 0 if self._new else shallowest

    def _is_overdue(self, segment: int, rows: int) -> bool:
        waited = self._clock() - self._waiting_since[segment]
        return waited >= self._min_wait and waited >= self._patience * self._waste(segment, rows)
