"""The top class, and whether each watched class is raised."""

from typing import cast

import numpy as np

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.runtime.task import Decisions, Floats, Scores, positive
from dfbnet.engines.runtime.tasks.tagging import Tagging


class TopWithFlags(Tagging):
    """The top class, of softmax scores or of sigmoids, and any flags."""

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata, {flag.class_id: flag.above for flag in metadata.task.flags})

    def _odds_of_a_change(self, scores: Scores, log_odds: Floats, sharpness: float) -> Floats:
        return cast(Floats, 1 / self._chances_of_top(scores, sharpness).max(axis=-1) - 1)

    def log_likelihood(self, scores: Scores, full: Decisions, sharpness: float) -> float:
        chances = np.take_along_axis(
            self._chances_of_top(scores, sharpness), full["top"][:, None], 1
        )
        return super().log_likelihood(scores, full, sharpness) + float(
            np.log(positive(chances)).sum()
        )

    def describe(self, decision: Decisions, labels: tuple[str, ...]) -> str:
        top, flags = labels[int(decision["top"])], self._names_raised(decision, labels)
        return f"{top}, flagged {flags}" if flags else top
