"""What every exit said about every image, reduced to what the decision rule needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.runtime.decision import Confidences, Scores, confidence, fuse, outcomes

Classes: TypeAlias = NDArray[np.intp]


@dataclass(frozen=True)
class ExitAnswers:
    # (exits, images)
    confidences: Confidences
    # (exits + 1, images), with the fused class last.
    classes: Classes

    @classmethod
    def from_scores(cls, scores: Scores) -> Self:
        """`scores` has the shape (exits, images, classes)."""
        classes = np.vstack([scores.argmax(axis=2), fuse(scores).argmax(axis=1)])
        return cls(confidence(scores), classes)

    def __len__(self) -> int:
        return len(self.classes[0])

    def select(self, images: Classes) -> Self:
        return type(self)(self.confidences.take(images, axis=1), self.classes.take(images, axis=1))

    @property
    def exits(self) -> int:
        return len(self.confidences)

    @property
    def main_answers(self) -> Classes:
        answers: Classes = self.classes[self.exits - 1]
        return answers

    def replay(self, thresholds: Sequence[float]) -> tuple[Classes, Classes]:
        """Each image's outcome and answer, as the chain would give them."""
        taken = outcomes(self.confidences, thresholds)
        return taken, self.classes[taken, np.arange(len(taken))]
