"""What every exit said about every image, reduced to what the decision rule needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.runtime.decision import fuse, outcomes
from dfbnet.engines.runtime.task import Confidences, Decisions, Scores, Task

Classes: TypeAlias = NDArray[np.intp]


@dataclass(frozen=True)
class ExitAnswers:
    # The gates: (exits, images).
    confidences: Confidences
    # (exits + 1, images), with that of fusion last.
    decisions: Decisions
    task: Task

    @classmethod
    def from_scores(cls, scores: Scores, task: Task) -> Self:
        """`scores` has the shape (exits, images, classes)."""
        decisions = np.vstack([task.decide(scores), task.decide(fuse(scores))])
        return cls(task.gate(scores), decisions, task)

    def __len__(self) -> int:
        return len(self.decisions[0])

    def select(self, images: Classes) -> Self:
        confidences, decisions = self.confidences.take(images, 1), self.decisions.take(images, 1)
        return type(self)(confidences, decisions, self.task)

    @property
    def exits(self) -> int:
        return len(self.confidences)

    @property
    def main_answers(self) -> Decisions:
        answers: Decisions = self.decisions[self.exits - 1]
        return answers

    def changed(self, answers: Decisions) -> NDArray[np.bool_]:
        """Where these differ from the main stream's."""
        return self.task.differ(answers, self.main_answers)

    def replay(self, thresholds: Sequence[float]) -> tuple[Classes, Decisions]:
        """Each image's outcome and answer, as the chain would give them."""
        taken = outcomes(self.confidences, thresholds)
        return taken, self.decisions[taken, np.arange(len(taken))]
