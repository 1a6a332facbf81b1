"""What the server has done since it started, through every reload. For the event loop only."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable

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


class TrafficCounters:
    def __init__(self) -> None:
        self.requests = Counter[tuple[str, str]]()
        self.answers = Counter[tuple[str, str]]()
        self.answers_by_version = Counter[tuple[str, str]]()
        self.reloads = Counter[tuple[str]]({("ok",): 0, ("failed",): 0})
        # By model: what its answers and audits took, and what the main stream would have.
        self.work = Counter[tuple[str]]()
        self.main_work = Counter[tuple[str]]()
        # By model and stage.
        self.stages = defaultdict[tuple[str, str], Durations](Durations)

    def note(
        self, model: Model, version: str, rows: Iterable[ImageRow], seconds: dict[str, float]
    ) -> None:
        manifest = model.bundle.manifest
        name, main = manifest.name, manifest.main_stream
        for row in rows:
            if not isinstance(row.result, DfbnetError):
                number = manifest.exits if model.main_only else len(row.scores)
                self.answers[name, "fused" if row.fused else str(number)] += 1
                self.answers_by_version[name, version] += 1
                self.main_work[name,] += main.multiply_adds
                ran = manifest.segments if row.followed else manifest.segments[:number]
                for graph in (main,) if model.main_only else ran:
                    self.work[name,] += graph.multiply_adds
        for stage, time in seconds.items():
            self.stages[name, stage].add(time)
