"""Timing several loads against each other, on a machine that may be doing other work.

A wall clock would not do: a short run often fits between two preemptions, and a long one never
does. So a CPU is timed by the thread's own clock. A GPU goes on while its thread is preempted, but
is steady apart from that, so there the fastest run counts, minus other processes' time slices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from time import monotonic
from typing import Self

import numpy as np

from dfbnet.engines.evaluation.time_slices import MANY_SLICES, Replay
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.interfaces import Device
from dfbnet.engines.runtime.thresholds import leaving_at

# More repeats in a round than this do not improve a tiny network's timing.
_MOST_REPEATS = 40
# Timings are steady if each ratio's interquartile range is at most this share of its median.
_STEADY = 0.2


@dataclass(frozen=True)
class Effort:
    """A timing exceeds `seconds` if that is what `rounds` take."""

    seconds: float
    rounds: int


THOROUGH = Effort(seconds=3, rounds=5)
QUICK = Effort(seconds=0.3, rounds=3)


@dataclass(frozen=True)
class Load:
    run: Callable[[], object]
    images: int

    @classmethod
    def through(
        cls, chain: Chain, pixels: Sequence[Pixels], exits: Sequence[int], at_once: int
    ) -> Self:
        """One image per entry of `exits`, which leaves at that exit. They are sent `at_once`."""
        images = [pixels[row % len(pixels)] for row in range(len(exits))]
        thresholds = [leaving_at(index, chain.workspace.segments) for index in exits]

        def run() -> None:
            for start in range(0, len(images), at_once):
                part = slice(start, start + at_once)
                for row in chain.complete(images[part], thresholds[part]):
                    row.answer()

        return cls(run, len(images))

    @classmethod
    def replaying(cls, replay: Replay) -> Self:
        """On a GPU, a cheap graph's run is as long as an expensive one's, and so loses as much."""
        launches = 1 if replay.workspace.device.gpu is None else replay.launches_in(MANY_SLICES)
        return cls(partial(replay.run, launches), launches * replay.rows)


@dataclass(frozen=True)
class Times:
    # Per image, by load.
    ms: list[float]
    # Whether the rounds agreed on how the loads compare.
    is_steady: bool
    # Over all the rounds, outliers included.
    mean_ms: list[float]


def time_interleaved(
    device: Device,
    loads: Sequence[Load],
    turns: Sequence[int] = (),
    effort: Effort = THOROUGH,
    shortest: Replay | None = None,
) -> Times:
    """`turns` is the order of the loads, if not each once. The last load is the baseline.

    Loads that differ in length need `shortest`, the launch that shows what time slices add to each.
    """
    order, seconds = turns or range(len(loads)), effort.seconds / effort.rounds
    rounds = np.array(
        [_round(device, loads, order, seconds, shortest) for _ in range(effort.rounds)]
    )
    low, middle, high = np.quantile(rounds / rounds[:, -1:], (0.25, 0.5, 0.75), axis=0)
    # Ratios within a round, since the machine's speed drifts from one to the next.
    ms = middle * np.median(rounds[:, -1])
    is_steady = bool((high - low <= _STEADY * middle).all())
    return Times(ms.tolist(), is_steady, rounds.mean(axis=0).tolist())


def _round(
    device: Device,
    loads: Sequence[Load],
    turns: Sequence[int],
    seconds: float,
    shortest: Replay | None,
) -> list[float]:
    taken: list[list[float]] = [[] for _ in loads]
    ends, repeats = monotonic() + seconds, 0
    # In a sandbox a thread's clock may tick only every 10 ms. It then reads 0 for most runs of a
    # short load, and takes many more of them.
    while not all(map(any, taken)) or (
        monotonic() < ends and (repeats < _MOST_REPEATS or not all(map(all, taken)))
    ):
        for turn in turns:
            started = device.clock()
            loads[turn].run()
            taken[turn].append(1000 * (device.clock() - started) / loads[turn].images)
        repeats += 1
    if device.gpu is None:
        return [fmean(own) for own in taken]
    return [
        min(own) / (shortest.slowdown(min(own) * load.images / 1000, len(own)) if shortest else 1)
        for load, own in zip(loads, taken, strict=True)
    ]
