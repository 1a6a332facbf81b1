"""How long a branch trains. By default no clock is read, so a busy machine trains the same exit.

The number of views then comes from a nominal device, and a real one takes what time it takes.
"""

import math
from dataclasses import dataclass
from typing import Self

# A branch's nominal seconds: this many, and more for each image, up to the last.
_LEAST_SECONDS, _SECONDS_PER_IMAGE, _MOST_SECONDS = 120, 0.015, 1800
# A large model is worth more: this many, for each billion of its multiply-adds.
_SECONDS_PER_BILLION = 4
# A nominal device's seconds for each view, and for each billion multiply-adds of a branch.
_CPU, _GPU = (5e-3, 5e-3), (5e-4, 5e-5)
# Scoring an image takes one pass, and training on it takes three.
_PASSES = 3
# `epochs` is multiplied by this where the model scores the views.
_PATIENCE = 25


@dataclass(frozen=True)
class Schedule:
    views: int
    # Whether the model scores each view afresh.
    is_scored: bool
    # Training speeds its schedule up, to end within this. It is infinite unless the user set it.
    seconds: float


@dataclass
class TrainingBudget:
    # What is left of `--train-minutes`.
    seconds: float
    # The most epochs, unless the model can score new views of the images.
    epochs: int
    on_gpu: bool
    has_trained: bool = False

    @classmethod
    def of(cls, minutes: float | None, epochs: int, on_gpu: bool) -> Self:
        return cls(math.inf if minutes is None else 60 * minutes, epochs, on_gpu)

    def spend(self, seconds: float) -> None:
        self.seconds, self.has_trained = max(0, self.seconds - seconds), True

    def seconds_for(self, images: int, model_work: float, share: float = 1) -> float:
        """For one branch, which has this `share` of any minutes that the user gave."""
        by_images = _LEAST_SECONDS + _SECONDS_PER_IMAGE * images
        usual = min(max(by_images, _SECONDS_PER_BILLION * model_work / 1e9), _MOST_SECONDS)
        return usual if math.isinf(self.seconds) else share * self.seconds

    def schedule(self, images: int, share: float, work: float, model_work: float) -> Schedule:
        """`work` and `model_work` are the multiply-adds of the branch and of the full model."""
        per_view, per_billion = _GPU if self.on_gpu else _CPU
        training, scoring = per_view + per_billion * work / 1e9, per_billion * model_work / 1e9
        seconds, views = self.seconds_for(images, model_work, share), self.epochs * images
        if is_scored := views * scoring / _PASSES <= seconds / 2:
            views, training = views * _PATIENCE, training + scoring / _PASSES
        if math.isinf(self.seconds):
            return Schedule(min(views, round(seconds / training)), is_scored, math.inf)
        return Schedule(views, is_scored, seconds)
