"""What an answer is. Whatever makes, compares or counts answers asks here. `tasks/` has each.

A *decision* is what the user's code acts on, and so what a bound is about. An exit's *gate* says
how sure it is of its decision; `decision.py` compares that with the exit's threshold.
Classes lie along the last axis, and any axes before it are a batch.

`dfbnet package` traces `gate_at`, `early_answer` and `to_logits` into ONNX, so they read no value
or size of a batch in Python, and never call `np.asarray`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol, Self, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.bundle.task_spec import GateSpec, TaskSpec

Scores: TypeAlias = NDArray[np.float32]
# One element for each image, of the task's `dtype`. Only the task looks inside it.
Decisions: TypeAlias = NDArray[Any]
Classes: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]
Floats: TypeAlias = NDArray[np.float64]
# Widened from float32, so that a threshold is the user's number and not its nearest float32.
Confidences: TypeAlias = Floats

# Each image's top class and gate at the exit before. A first exit has none.
Earlier: TypeAlias = tuple[Classes, Confidences] | None

# The gate of an early exit that raises a flag, or that the guard closes. It is above 0, since a
# threshold of 0 always exits.
CLOSED_GATE = 1e-6
# With flags or a guard, no threshold that is chosen is lower, so such an image always goes on.
LEAST_THRESHOLD = 1e-3
# With more classes than this for each pick, repeated argmax is quicker than a sort.
_CLASSES_FOR_EACH_PICK = 100


class _Tensor(Protocol):
    """PyTorch's tensor, which this part may not import."""

    @property
    def ndim(self) -> int: ...

    def softmax(self, dim: int) -> Self: ...

    def neg(self) -> Self: ...

    def exp(self) -> Self: ...

    def add(self, other: float) -> Self: ...

    def reciprocal(self) -> Self: ...


class JudgedRow(Protocol):
    """An image in the chain, as the exit before judged it."""

    top: int
    gate: float


Tensor = TypeVar("Tensor", bound=_Tensor)


class Task(ABC):
    """The methods' default bodies suit a task with no flags or tags."""

    dtype: np.dtype[Any] = np.dtype(np.intp)
    spec, gate_spec = TaskSpec(), GateSpec()
    flag_labels: tuple[str, ...] = ()
    flag_weights: Floats = np.ones(0)

    @property
    def least_threshold(self) -> float:
        return LEAST_THRESHOLD if self.flag_labels or self.gate_spec.guard else 0

    def scores(self, logits: Tensor) -> Tensor:
        """This is traced into each exported graph, so a back end returns scores."""
        if self.spec.has_sigmoids:
            # ONNX Runtime's own is right only to 1e-7, and all of SigLIP's scores may be smaller.
            return logits.neg().exp().add(1).reciprocal()
        # Not -1, which would change each graph's hash, and so void certificates at a new export.
        return logits.softmax(logits.ndim - 1)

    @abstractmethod
    def decide(self, scores: Scores) -> Decisions: ...

    @abstractmethod
    def gate(self, scores: Scores, sharpness: float = 1) -> Confidences:
        """Above 0 and up to 1, and NaN where the scores are."""

    def early_answer(self, scores: Scores) -> Scores:
        """What an early exit with these scores answers with."""
        return scores

    def probabilities(self, answer: Scores, gate: float) -> Scores:
        """One image's, for each label."""
        return answer

    def must_be_exact(self, top: int) -> bool:
        """Whether an answer with this top class may not rest on pixels that a GPU decoded."""
        return False

    def fields(self, answer: Scores) -> dict[str, Any]:
        """One image's values for `TaskSpec.answer_fields`, except its tags."""
        return {}

    @property
    def risk(self) -> Risk:
        """The risk that the gate was made for."""
        return "tag_mismatch" if self.gate_spec.kind == "tag-overlap" else "disagreement"

    def sharpness(self, exit_index: int) -> float:
        fitted = self.gate_spec.sharpness
        return fitted[exit_index] if exit_index < len(fitted) else 1

    def gate_at(
        self, scores: Scores, exit_index: int, is_last: bool, earlier: Earlier = None
    ) -> Confidences:
        gates = self._unguarded_gate_at(scores, exit_index, is_last, earlier)
        if is_last:
            return gates
        return self.guarded(gates, scores, exit_index, earlier[1] if earlier else None)

    def _unguarded_gate_at(
        self, scores: Scores, exit_index: int, is_last: bool, earlier: Earlier
    ) -> Confidences:
        return self.gate(scores, self.sharpness(exit_index))

    def guarded(
        self, gates: Confidences, scores: Scores, exit_index: int, earlier: Confidences | None
    ) -> Confidences:
        """An early exit's gates, closed for the images that a guarded class may lose there.

        Every later gate stays closed too, so that the full model answers. The certificate rests
        on that: see `calibration/class_guard.py`.
        """
        if not (guard := self.gate_spec.guard):
            return gates
        classes, cuts = self._guard_arrays
        may_lose = (scores[..., classes] >= cuts) & ~self._answers_with(scores, classes)
        is_closed = may_lose.any(axis=-1) & (gates > guard.floors[exit_index])
        if earlier is not None:
            is_closed = is_closed | ~(earlier > LEAST_THRESHOLD)
        # By the minimum, which keeps a NaN.
        return np.where(is_closed, np.minimum(gates, CLOSED_GATE), gates)

    @cached_property
    def _guard_arrays(self) -> tuple[Classes, Floats]:
        cuts = self.gate_spec.guard.cuts if self.gate_spec.guard else {}
        return np.array([*cuts], np.intp), np.array([*cuts.values()])

    def _answers_with(self, scores: Scores, classes: Classes) -> Mask:
        """Whether each of these classes is the answer. They lie along the last axis."""
        return cast(Mask, scores.argmax(-1, keepdims=True) == classes)

    def judge(
        self, batch: Scores, exit_index: int, is_last: bool, rows: Sequence[JudgedRow]
    ) -> tuple[Classes, Confidences]:
        """The top class and the gate of each of the chain's rows."""
        earlier = None
        if exit_index:
            earlier = np.array([row.top for row in rows]), np.array([row.gate for row in rows])
        return batch.argmax(1), self.gate_at(batch, exit_index, is_last, earlier)

    def judge_one(
        self, scores: Scores, exit_index: int, is_last: bool, row: JudgedRow
    ) -> tuple[int, float]:
        tops, gates = self.judge(scores[None], exit_index, is_last, [row])
        return tops.item(), gates.item()

    def differ(self, these: Decisions, those: Decisions) -> Mask:
        """Whether an answer has changed, for each pair of decisions."""
        return np.asarray(these != those)

    def losses(self, these: Decisions, those: Decisions, risk: Risk) -> Floats:
        """From 0 to 1 for each pair: what a bound on `risk` takes the mean of."""
        return self.differ(these, those).astype(np.float64)

    def top(self, decisions: Decisions) -> Classes:
        return decisions

    def classes_in(self, decisions: Decisions) -> tuple[Classes, Classes]:
        """The classes that a row of decisions gives, each after the number of its image."""
        return np.arange(len(decisions)), self.top(decisions)

    def gives(self, decisions: Decisions, images: Classes, classes: Classes) -> Mask:
        """Whether a row of decisions gives each of these classes for the image beside it."""
        return np.asarray(self.top(decisions)[images] == classes)

    def missed_scores(self, scores: Scores, decisions: Decisions, full: Decisions) -> Floats:
        """For each image, an exit's lowest score for a class that only the full model gives.

        It is 1 where there is none. `decisions` is the row that these `scores` give.
        """
        images, classes = self.classes_in(full)
        is_missed, lowest = ~self.gives(decisions, images, classes), np.ones(len(full))
        np.fmin.at(lowest, images[is_missed], scores[images[is_missed], classes[is_missed]])
        return lowest

    def flagged(self, decisions: Decisions) -> Mask:
        """Whether each flag is raised. The flags lie along a new last axis."""
        return np.zeros((*decisions.shape, 0), bool)

    def flags_of(self, scores: Scores) -> list[int]:
        """The numbers of the flags that one image raises."""
        if not self.flag_labels:
            return []
        return list(np.flatnonzero(self.flagged(self.decide(scores))).tolist())

    def tags(self, scores: Scores) -> list[int]:
        """The classes that one image raises, the likeliest first."""
        return []

    def describe(self, decision: Decisions, labels: tuple[str, ...]) -> str:
        return labels[int(decision)]


def ranked(scores: Scores, count: int) -> Classes:
    """The likeliest classes, in order."""
    if _CLASSES_FOR_EACH_PICK * count >= scores.shape[-1]:
        # A stable sort breaks ties as argmax does, so the first is always the top class.
        return (-scores).argsort(kind="stable")[..., :count]
    left, best = scores.copy(), np.empty((*scores.shape[:-1], count), np.intp)
    for place in range(count):
        best[..., place] = left.argmax(-1)
        np.put_along_axis(left, best[..., place, None], -np.inf, -1)
    return best


def gaps_from(scores: Scores, reference: Scores, spec: TaskSpec) -> Scores:
    """The distances that a tolerance limits. Both arguments end in (images, classes)."""
    gaps: Scores = np.abs(scores - reference) / sizes_of(reference, spec)
    return gaps


def sizes_of(reference: Scores, spec: TaskSpec) -> Scores:
    """What a tolerance is a share of: 1, or a raw output's own largest value if that is more."""
    sizes = np.ones_like(reference[..., :1, :])
    for columns in spec.columns.values():
        sizes[..., columns] = np.abs(reference[..., columns]).max(
            (-2, -1), keepdims=True, initial=1
        )
    return sizes


def to_logits(scores: Scores, spec: TaskSpec) -> Floats:
    """Finite logits that give these scores again. Raw outputs stay as they are."""
    if spec.is_raw:
        return scores.astype(np.float64)
    return logit(scores) if spec.has_sigmoids else np.log(positive(scores))


def positive(chances: NDArray[np.floating]) -> Floats:
    return cast(Floats, np.maximum(chances, 1e-38, dtype=np.float64))


def logit(chances: NDArray[np.floating]) -> Floats:
    """Finite also where a score in float32 has rounded to 0 or to 1."""
    return cast(Floats, np.log(positive(chances) / np.maximum(1 - chances, 3e-8)))


def sigmoid(log_odds: Floats) -> Floats:
    return cast(Floats, 1 / (1 + np.exp(-log_odds)))
