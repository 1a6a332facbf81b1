"""What the server has done since it started, through every reload. For the event loop only."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import add
from typing import Self, TypeAlias

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


Labels: TypeAlias = tuple[str, str]


@dataclass(slots=True)
class Durations:
    """A histogram without the locks of prometheus-client's, which one thread does not need."""

    # A bucket for each of `SECONDS`, and one for longer times.
    counts: list[int] = field(default_factory=lambda: [0] * (len(SECONDS) + 1))
    total: float = 0.0

    def absorb(self, other: Self) -> None:
        self.counts = list(map(add, self.counts, other.counts))
        self.total += other.total


class RequestCounters:
    """Kept by each process that reads requests."""

    def __init__(self) -> None:
        # By route and status.
        self.statuses = Counter[Labels]()
        # By model and stage.
        self.stages = defaultdict[Labels, Durations](Durations)

    def note_stages(self, model: str, seconds: dict[str, float]) -> None:
        for stage, time in seconds.items():
            durations = self.stages[model, stage]
            durations.counts[bisect_left(SECONDS, time)] += 1
            durations.total += time

    def absorb(self, statuses: Mapping[Labels, int], stages: Mapping[Labels, Durations]) -> None:
        """Adds a worker's counts."""
        self.statuses.update(statuses)
        for key, durations in stages.items():
            self.stages[key].absorb(durations)


class AnswerCounters:
    """Kept by the process that runs the models. Each key begins with the model's name."""

    def __init__(self) -> None:
        self.by_exit = Counter[Labels]()
        self.by_flag = Counter[Labels]()
        self.outside_bound = Counter[tuple[str]]()


@dataclass(frozen=True)
class ModelUsage:
    images: int
    # Of the first segment, since the last reload.
    launches: int
    decode: Durations
    inference: Durations
