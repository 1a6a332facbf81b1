"""What the server has done since it started, through every reload. For the event loop only."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import add
from typing import Self

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import ImageRow

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Durations:
    """A histogram without the locks of prometheus-client's, which one thread does not need."""

    def __init__(self) -> None:
        # For each of `SECONDS`, and then for all that is longer.
        self.counts = [0] * (len(SECONDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.total += seconds

    def absorb(self, other: Self) -> None:
        self.counts = list(map(add, self.counts, other.counts))
        self.total += other.total


class RequestCounters:
    """Kept where requests are read."""

    def __init__(self) -> None:
        # By route and status.
        self.statuses = Counter[tuple[str, str]]()
        # By model and stage.
        self.stages = defaultdict[tuple[str, str], Durations](Durations)

    def note_stages(self, model: str, seconds: dict[str, float]) -> None:
        for stage, time in seconds.items():
            self.stages[model, stage].add(time)

    def absorb(self, other: Self) -> None:
        self.statuses.update(other.statuses)
        for key, durations in other.stages.items():
            self.stages[key].absorb(durations)


class AnswerCounters:
    """Kept where the models run. Each key begins with the model's name."""

    def __init__(self) -> None:
        self.by_exit = Counter[tuple[str, str]]()
        self.by_version = Counter[tuple[str, str]]()
        # What its answers and audits took, and what the main stream would have.
        self.work = Counter[tuple[str]]()
        self.main_work = Counter[tuple[str]]()

    def note(self, model: Model, version: str, rows: Iterable[ImageRow]) -> None:
        manifest = model.bundle.manifest
        name, main = manifest.name, manifest.main_stream
        answered = work = 0
        for row in rows:
            if not isinstance(row.result, DfbnetError):
                number = model.exit_of(row)
                self.by_exit[name, "fused" if row.fused else str(number)] += 1
                answered += 1
                ran = manifest.segments if row.followed else manifest.segments[:number]
                for graph in (main,) if model.main_only else ran:
                    work += graph.multiply_adds
        if answered:
            self.by_version[name, version] += answered
            self.main_work[name,] += answered * main.multiply_adds
            self.work[name,] += work
