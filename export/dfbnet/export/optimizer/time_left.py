"""Tells the user which step a run is at, and roughly how long the rest will take."""

import logging
from typing import Literal, TypeAlias

from dfbnet.engines.terminal import duration
from dfbnet.export.optimizer.candidates.kind import Context
from dfbnet.export.optimizer.scarce_flags import MOST_COMPARED

log = logging.getLogger(__name__)

Step: TypeAlias = Literal["Building candidates", "Choosing the exits", "Exporting", "Proving"]

# How long each step takes, in builds of the model. Scoring and training come on top.
_BUILDS: dict[Step, float] = {
    "Building candidates": 3,
    "Choosing the exits": 2,
    "Exporting": 3,
    "Proving": 1,
}
# How long running the candidates takes, in passes of the model over the search's images.
_SEARCH_PASSES = 0.25


def begin(step: Step, context: Context) -> None:
    place, scorer = [*_BUILDS].index(step), context.scorer
    images: float = scorer.unscored()
    seconds = scorer.seconds_to_build * sum([*_BUILDS.values()][place:])
    if place <= [*_BUILDS].index("Choosing the exits"):
        images += _SEARCH_PASSES * min(context.share.images, MOST_COMPARED)
        seconds += context.budget.seconds_for(context.share.images, context.teacher.multiply_adds)
    log.info("%s; about %s left", step, duration(seconds + images * scorer.seconds_per_image))
