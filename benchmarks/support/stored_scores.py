"""A bundle's scores at every exit on a folder of images, for a benchmark to replay."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.evaluation.costs import Costs, measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes, Floats, Scores
from dfbnet.engines.terminal import track
from dfbnet.export import default_bundle

BundleArgument = Annotated[Path | None, typer.Argument(help="By default, the built-in model.")]
DataOption = Annotated[Path, typer.Option(help="Images that the exits were not trained on.")]
ScoresOption = Annotated[Path | None, typer.Option(help="An .npz file that caches their scores.")]
DrawsOption = Annotated[int, typer.Option(min=1, help="Seeded repetitions.")]
BranchCostOption = Annotated[
    list[float] | None,
    typer.Option(help="Each branch's share of the full model's time. By default, timed here."),
]
ClassShareOption = Annotated[
    list[float] | None, typer.Option(help="Each class folder's share of the traffic.")
]


@dataclass(frozen=True)
class StoredScores:
    # Closed, so it only describes the bundle.
    model: Model
    paths: list[Path]
    # (exits, images, classes)
    scores: Scores
    costs: Costs

    @classmethod
    def load(
        cls,
        bundle: Path | None,
        *folders: Path,
        cache: Path | None = None,
        branch_costs: list[float] | None = None,
    ) -> Self:
        paths = [path for folder in folders for path in find_images(folder)]
        with Model.load(bundle or default_bundle()) as model:
            if cache and cache.exists():
                scores = np.load(cache)["scores"]
            else:
                rows = model.run_files(track(paths, "Scoring"), (1.0,) * len(model.thresholds))
                scores = np.stack([row.scores for row in rows if row.scores], axis=1)
                if cache:
                    np.savez(cache, scores=scores)
            if branch_costs:
                # The last outcome is fusion, which is free.
                costs = Costs(np.cumsum([*branch_costs, 1, 0]), main_ms=1)
            else:
                with model.load_full_model() as full:
                    costs = measure_costs(model, full, batch_size=1)
        if scores.shape[1] != len(paths):
            raise DfbnetError(f"only {scores.shape[1]} of the {len(paths)} images have scores")
        return cls(model, paths, scores, costs)

    @property
    def answers(self) -> ExitAnswers:
        return ExitAnswers.from_scores(self.scores, self.model.chain.task)

    @property
    def exit_costs(self) -> Floats:
        """The time up to each exit's answer, with the full model alone as 1."""
        return self.costs.outcome_ms[:-1] / self.costs.main_ms

    @property
    def branch_costs(self) -> list[float]:
        return [float(cost) for cost in np.diff(self.exit_costs[:-1], prepend=0)]

    def weights(self, class_shares: list[float] | None) -> Floats:
        """Each image's share of the traffic. By default the shares are equal."""
        weights = np.ones(len(self.paths))
        if class_shares:
            folders = np.unique([path.parent.name for path in self.paths], return_inverse=True)[1]
            weights = (class_shares / np.bincount(folders))[folders]
        return np.asarray(weights / weights.sum())


def with_swapped_early_scores(scores: Scores, *donors: Classes) -> Scores:
    """Appends a copy of the images for each of `donors`, with that donor's early scores."""
    return np.hstack([scores, *(np.vstack([scores[:-1, own], scores[-1:]]) for own in donors)])
