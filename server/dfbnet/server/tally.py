"""What the server has done since it started, through every reload. For the event loop only."""

from collections import Counter
from itertools import accumulate

from prometheus_client import Histogram

from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Tally:
    def __init__(self) -> None:
        self.requests = Counter[tuple[str, str]]()
        self.answers = Counter[tuple[str, str]]()
        self.reloads = Counter[tuple[str]]({("ok",): 0, ("failed",): 0})
        # By model: what its answers took, and what the main stream alone would have.
        self.work = Counter[tuple[str]]()
        self.main_work = Counter[tuple[str]]()
        self.stage_seconds = Histogram(
            "dfbnet_stage_seconds",
            "A request's time in each stage, waiting included.",
            ["model", "stage"],
            buckets=_SECONDS,
            registry=None,
        )

    def note(self, model: Model, answers: list[Prediction], seconds: dict[str, float]) -> None:
        manifest = model.bundle.manifest
        name, main = manifest.name, manifest.main_stream.multiply_adds
        up_to_exit = [0, *accumulate(graph.multiply_adds for graph in manifest.segments)]
        for answer in answers:
            self.answers[name, "fused" if answer.fused else str(answer.exit)] += 1
            self.work[name,] += main if model.main_only else up_to_exit[answer.exit]
        self.main_work[name,] += main * len(answers)
        for stage, time in seconds.items():
            self.stage_seconds.labels(name, stage).observe(time)
