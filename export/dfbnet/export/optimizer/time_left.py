"""Telling the user which step a run is at, and roughly how long the rest will take."""

import logging
from dataclasses import dataclass
from typing import Literal, TypeAlias

from dfbnet.engines.terminal import duration
from dfbnet.export.optimizer.scarce_flags import MOST_COMPARED
from dfbnet.export.optimizer.scores import Scorer
from dfbnet.export.optimizer.training_budget import TrainingBudget

log = logging.getLogger(__name__)

Step: TypeAlias = Literal["Building candidates", "Choosing the exits", "Exporting", "Proving"]

# Beside the model's pass and the training, each step takes about as long as so many builds of the
# model, and so many passes of it over the images of the search.
_BUILDS: dict[Step, float] = {
    "Building candidates": 3,
    "Choosing the exits": 2,
    "Exporting": 3,
    "Proving": 1,
}
_SEARCH_PASSES = 0.25


@dataclass(frozen=True)
class TimeLeft:
    scorer: Scorer
    budget: TrainingBudget
    search_images: int

    def begin(self, step: Step) -> None:
        place, scorer = [*_BUILDS].index(step), self.scorer
        images: float = scorer.unscored()
        seconds = scorer.seconds_to_build * sum([*_BUILDS.values()][place:])
        if place <= [*_BUILDS].index("Choosing the exits"):
            images += _SEARCH_PASSES * min(self.search_images, MOST_COMPARED)
            seconds += self.budget.seconds
        log.info("%s; about %s left", step, duration(seconds + images * scorer.seconds_per_image))
