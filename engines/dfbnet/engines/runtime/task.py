"""What an answer is. Whatever makes, compares or counts answers asks here.

A *decision* is what the user's code acts on, and so what a bound is about. An exit's *gate* says
how sure it is of its decision; `decision.py` compares that with the exit's threshold.
Classes lie along the last axis, and any axes before it are a batch.
"""

from abc import ABC, abstractmethod
from typing import Protocol, Self, TypeAlias, TypeVar, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dfbnet.engines.bundle.card import ModelCard

Scores: TypeAlias = NDArray[np.float32]
Decisions: TypeAlias = NDArray[np.intp]
# Widened from float32, so that a threshold is the user's number and not its nearest float32.
Confidences: TypeAlias = NDArray[np.float64]


class _Tensor(Protocol):
    """PyTorch's, which this part may not import."""

    @property
    def ndim(self) -> int: ...

    def softmax(self, dim: int) -> Self: ...


Tensor = TypeVar("Tensor", bound=_Tensor)


class Task(ABC):
    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """This is traced into each exported graph, so a back end returns scores."""

    @abstractmethod
    def decide(self, scores: Scores) -> Decisions: ...

    @abstractmethod
    def gate(self, scores: Scores) -> Confidences:
        """From 0 to 1, and NaN where the scores are."""

    def decide_and_gate(self, batch: Scores) -> list[tuple[int, float]]:
        """Both, for each row, as the Python numbers that the chain's loop wants."""
        return list(zip(self.decide(batch).tolist(), self.gate(batch).tolist(), strict=True))

    def differ(self, these: ArrayLike, those: ArrayLike) -> NDArray[np.bool_]:
        """Whether an answer has changed, for each pair of decisions."""
        changed: NDArray[np.bool_] = np.not_equal(these, those)
        return changed

    def ranked(self, scores: Scores, count: int) -> Decisions:
        """The likeliest classes, in order."""
        # A stable sort breaks ties as argmax does, so the first is always the top class.
        return (-scores).argsort(kind="stable")[..., :count]


@final
class OneLabel(Task):
    """Softmax scores, the top class as the decision, and its probability as the gate."""

    def scores(self, logits: Tensor) -> Tensor:
        # Not -1, which would change each graph's hash, and so void certificates at a new export.
        return logits.softmax(logits.ndim - 1)

    def decide(self, scores: Scores) -> Decisions:
        decisions: Decisions = scores.argmax(-1)
        return decisions

    def gate(self, scores: Scores) -> Confidences:
        top: Confidences = np.maximum.reduce(scores, axis=-1).astype(np.float64)
        return top

    def decide_and_gate(self, batch: Scores) -> list[tuple[int, float]]:
        # Not by `gate`, whose longer code is slow in the caches that a segment has just flushed.
        return [(top, batch.item(row, top)) for row, top in enumerate(batch.argmax(1).tolist())]


ONE_LABEL = OneLabel()
_TASKS = {"one-label": ONE_LABEL}


def task_of(card: ModelCard) -> Task:
    return _TASKS[card.task]
