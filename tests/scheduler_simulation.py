"""The real scheduler on a simulated clock, with the kinds of launch costs that a GPU has."""

import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dfbnet.engines.backends.devices.cuda import gpu_buckets
from dfbnet.engines.runtime.scheduler import MIN_WAIT, Scheduler

BATCH = 32
_IN_FLIGHT = 256
_SIMULATED_IMAGES = 50_000
# A full model of 50 ms behind two small networks, and the share of images that each answers.
LARGE_SECONDS, LARGE_SHARES = (0.003, 0.0155, 0.05), (0.55, 0.2, 0.25)

# The seconds that a segment takes for so many rows.
LaunchCost: TypeAlias = Callable[[int, int], float]


def nearly_flat(seconds: float, segment: int, rows: int) -> float:
    """A small network, whose full batch costs 1.25 times one image."""
    return seconds * (1 + 0.25 * (rows - 1) / (BATCH - 1))


def by_padded_size(full_seconds: Sequence[float], segment: int, rows: int) -> float:
    """A large network, which keeps the GPU busy at any batch."""
    buckets = gpu_buckets(BATCH)
    return full_seconds[segment] * buckets[bisect_left(buckets, rows)] / BATCH


@dataclass(frozen=True)
class Simulated:
    per_second: float
    # The time that it took, over what the same rows would take in full batches.
    over_full_batches: float


def simulate(cost: LaunchCost, shares: Sequence[float], wait: float | None = None) -> Simulated:
    """The real scheduler, with a full queue, on a clock that each launch moves on by its cost.

    With `wait`, survivors wait that many seconds, whatever their launch would waste.
    """
    now, in_full_batches, answered, draw = 0.0, 0.0, 0, random.Random(0)

    def waste(segment: int, rows: int) -> float:
        return cost(segment, rows) - cost(segment, BATCH) * rows / BATCH if wait is None else 0

    def arrivals(count: int) -> list[tuple[float, int]]:
        return [(now, depth) for depth in draw.choices(range(len(shares)), shares, k=count)]

    least = MIN_WAIT if wait is None else wait
    scheduler = Scheduler[tuple[float, int]]([BATCH] * len(shares), waste, least, lambda: now)
    scheduler.add(arrivals(_IN_FLIGHT))
    while answered < _SIMULATED_IMAGES and (step := scheduler.next_step()):
        now += cost(step.segment, len(step.rows))
        in_full_batches += cost(step.segment, BATCH) * len(step.rows) / BATCH
        leaving = [arrived for arrived, depth in step.rows if depth == step.segment]
        answered += len(leaving)
        if survivors := [row for row in step.rows if row[1] > step.segment]:
            scheduler.advance(step.segment, survivors)
        scheduler.add(arrivals(len(leaving)))
    return Simulated(answered / now, now / in_full_batches)
