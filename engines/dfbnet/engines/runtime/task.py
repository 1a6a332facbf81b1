"""What an answer is. Whatever makes, compares or counts answers asks here.

A *decision* is what the user's code acts on, and so what a bound is about. An exit's *gate* says
how sure it is of its decision; `decision.py` compares that with the exit's threshold.
Classes lie along the last axis, and any axes before it are a batch.

`dfbnet package` traces `gate_at` and `to_logits` into ONNX, so they read no value or size of a
batch in Python, and never call `np.asarray`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol, Self, TypeAlias, TypeVar, cast, final

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.bundle.task_spec import GateSpec, TaskSpec
from dfbnet.engines.runtime import learned_gate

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
_CLOSED_GATE = 1e-6
# With flags or a guard, no threshold that is chosen is lower, so such an image always goes on.
LEAST_THRESHOLD = 1e-3
# With more classes than this for each pick, repeated argmax is quicker than a sort.
_CLASSES_FOR_EACH_PICK = 100
# The number of set bits in each byte. Triton's NumPy has no `bitwise_count`.
_BITS_SET = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class _Tensor(Protocol):
    """PyTorch's tensor, which this part may not import."""

    @property
    def ndim(self) -> int: ...

    def softmax(self, dim: int) -> Self: ...

    def neg(self) -> Self: ...

    def exp(self) -> Self: ...

    def add(self, other: float) -> Self: ...

    def reciprocal(self) -> Self: ...


class _JudgedRow(Protocol):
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
        return np.where(is_closed, np.minimum(gates, _CLOSED_GATE), gates)

    @cached_property
    def _guard_arrays(self) -> tuple[Classes, Floats]:
        cuts = self.gate_spec.guard.cuts if self.gate_spec.guard else {}
        return np.array([*cuts], np.intp), np.array([*cuts.values()])

    def _answers_with(self, scores: Scores, classes: Classes) -> Mask:
        """Whether each of these classes is the answer. They lie along the last axis."""
        return cast(Mask, scores.argmax(-1, keepdims=True) == classes)

    def judge(
        self, batch: Scores, exit_index: int, is_last: bool, rows: Sequence[_JudgedRow]
    ) -> tuple[Classes, Confidences]:
        """The top class and the gate of each of the chain's rows."""
        earlier = None
        if exit_index:
            earlier = np.array([row.top for row in rows]), np.array([row.gate for row in rows])
        return batch.argmax(1), self.gate_at(batch, exit_index, is_last, earlier)

    def judge_one(
        self, scores: Scores, exit_index: int, is_last: bool, row: _JudgedRow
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


class OneLabel(Task):
    """Softmax scores, the top class as the decision, and its probability as the gate."""

    def decide(self, scores: Scores) -> Decisions:
        return np.asarray(scores.argmax(-1))

    def gate(self, scores: Scores, sharpness: float = 1) -> Confidences:
        # This task's exits have their sharpness in their weights, as a temperature.
        top: Confidences = np.maximum.reduce(scores, axis=-1).astype(np.float64)
        return top

    def judge_one(
        self, scores: Scores, exit_index: int, is_last: bool, row: _JudgedRow
    ) -> tuple[int, float]:
        # Not by `gate`, whose longer code is slow in the caches that a segment has just flushed.
        top = int(scores.argmax())
        return top, scores.item(top)


@final
class LearnedOneLabel(OneLabel):
    """`OneLabel` with a learned gate at each early exit, or a guard, or both."""

    judge_one = Task.judge_one

    def __init__(self, gate: GateSpec) -> None:
        self.gate_spec = gate
        self._weights = [np.array([*item.model_dump().values()]) for item in gate.weights]

    def _unguarded_gate_at(
        self, scores: Scores, exit_index: int, is_last: bool, earlier: Earlier
    ) -> Confidences:
        if is_last or not self._weights:
            return self.gate(scores)
        tops, gates = earlier or (-1, 0.0)
        own = learned_gate.own_evidence(scores, self.sharpness(exit_index))
        evidence = learned_gate.with_earlier(own, scores.argmax(-1) == tops, gates)
        return learned_gate.chance(evidence, self._weights[exit_index])


class Tagging(Task):
    """A task whose decision has *tests*, each of one class's score: flags, or all the tags.

    A test's *margin* is how far that score lies above its cutoff, in logits. Times the exit's
    sharpness, that is taken as the log-odds that the full model raises it. The gate is
    1 / (1 + the odds of another decision + the odds of each flag, times its weight).
    """

    def __init__(self, metadata: ModelMetadata, cutoffs: dict[int, float | None]) -> None:
        """`cutoffs` is by class. None asks whether the class is on top."""
        self.spec, self.gate_spec = metadata.task, metadata.gate
        flags = [flag.class_id for flag in metadata.task.flags]
        self.flag_labels = tuple(metadata.labels[class_id] for class_id in flags)
        self.flag_weights = np.array(metadata.gate.flag_weights or [1.0] * len(flags))
        self.tested = np.array([*cutoffs], np.intp)
        self.on_top = np.array([cutoff is None for cutoff in cutoffs.values()], bool)
        self._cutoffs = np.array([0.5 if item is None else item for item in cutoffs.values()])
        # No score passes 1, however close it comes.
        self.cutoff_logits = np.where(self._cutoffs < 1, _logit(self._cutoffs), np.inf)
        # The flags' places among the tests.
        self.flag_tests = np.array([[*cutoffs].index(class_id) for class_id in flags], np.intp)
        # As bits, so that thousands of tags on many images take little memory.
        self.dtype = np.dtype([("top", np.intp), ("raised", np.uint8, (-(-len(cutoffs) // 8),))])

    def decide(self, scores: Scores) -> Decisions:
        decisions = np.zeros(scores.shape[:-1], self.dtype)
        decisions["top"] = -1 if self.spec.is_multi_label else scores.argmax(-1)
        decisions["raised"] = np.packbits(self._raises(scores), axis=-1)
        return decisions

    def gate(self, scores: Scores, sharpness: float = 1) -> Confidences:
        log_odds = self._log_odds(scores, sharpness)
        odds = self._odds_of_a_change(scores, log_odds, sharpness)
        if self.flag_labels:
            odds = odds + np.exp(log_odds[..., self.flag_tests]) @ self.flag_weights
            odds = odds + self._raises_a_flag(scores) / _CLOSED_GATE
        gates: Confidences = np.maximum(1 / (1 + odds), _CLOSED_GATE)
        return gates

    def _unguarded_gate_at(
        self, scores: Scores, exit_index: int, is_last: bool, earlier: Earlier
    ) -> Confidences:
        gates = super()._unguarded_gate_at(scores, exit_index, is_last, earlier)
        if is_last and self.flag_labels:
            # From here an image would go on to fusion, which could outvote the full model's flag.
            return gates + (1 - gates) * self._raises_a_flag(scores)
        return gates

    @abstractmethod
    def _odds_of_a_change(self, scores: Scores, log_odds: Floats, sharpness: float) -> Floats: ...

    def log_likelihood(self, scores: Scores, full: Decisions, sharpness: float) -> float:
        """The likelihood of the full model's decisions under an exit's gate, to fit `sharpness`."""
        log_odds = self._log_odds(scores, sharpness)
        return -float(np.logaddexp(0, np.where(self._raised(full), -log_odds, log_odds)).sum())

    def top(self, decisions: Decisions) -> Classes:
        return decisions["top"]

    def flagged(self, decisions: Decisions) -> Mask:
        return _is_set(decisions["raised"][..., self.flag_tests // 8], self.flag_tests)

    def tags(self, scores: Scores) -> list[int]:
        raised = self.tested[self._raises(scores)]
        return list(raised[ranked(scores[raised], len(raised))].tolist())

    def _raises(self, scores: Scores) -> Mask:
        above = scores[..., self.tested] > self._cutoffs
        return np.where(self.on_top, scores.argmax(-1, keepdims=True) == self.tested, above)

    def _raises_a_flag(self, scores: Scores) -> Mask:
        return cast(Mask, self._raises(scores)[..., self.flag_tests].any(axis=-1))

    def _raised(self, decisions: Decisions) -> Mask:
        return np.unpackbits(decisions["raised"], axis=-1, count=len(self.tested)).view(bool)

    def _names_raised(self, decision: Decisions, labels: tuple[str, ...]) -> str:
        return ", ".join(labels[class_id] for class_id in self.tested[self._raised(decision)])

    def _log_odds(self, scores: Scores, sharpness: float) -> Floats:
        log_odds = sharpness * (_logit(scores[..., self.tested]) - self.cutoff_logits)
        if self.on_top.any():
            of_top = _logit(self._chances_of_top(scores, sharpness)[..., self.tested])
            log_odds = np.where(self.on_top, of_top, log_odds)
        return log_odds.clip(-50, 50)

    def _chances_of_top(self, scores: Scores, sharpness: float) -> Floats:
        logits = to_logits(scores, self.spec)
        weights: Floats = np.exp(sharpness * (logits - logits.max(axis=-1, keepdims=True)))
        return cast(Floats, weights / weights.sum(axis=-1, keepdims=True))


@final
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
            np.log(_positive(chances)).sum()
        )

    def describe(self, decision: Decisions, labels: tuple[str, ...]) -> str:
        top, flags = labels[int(decision["top"])], self._names_raised(decision, labels)
        return f"{top}, flagged {flags}" if flags else top


@final
class ManyLabels(Tagging):
    """The set of tags whose sigmoids are above their thresholds. A flag is one of them."""

    def __init__(self, metadata: ModelMetadata) -> None:
        cutoffs = np.broadcast_to(metadata.task.tag_thresholds, len(metadata.labels)).tolist()
        own = {flag.class_id: flag.above for flag in metadata.task.flags if flag.above}
        super().__init__(metadata, dict(enumerate(cutoffs)) | own)

    def _odds_of_a_change(self, scores: Scores, log_odds: Floats, sharpness: float) -> Floats:
        if self.gate_spec.kind == "same-decision":
            return cast(Floats, np.exp(-np.abs(log_odds)).sum(axis=-1))
        # Expected tags of only one model / expected tags of both. No tags at all is a full match.
        raised, flips = log_odds > 0, _sigmoid(-np.abs(log_odds))
        both = np.where(raised.any(axis=-1), (raised * (1 - flips)).sum(axis=-1), 1)
        return cast(Floats, flips.sum(axis=-1) / both)

    def losses(self, these: Decisions, those: Decisions, risk: Risk) -> Floats:
        if risk != "tag_mismatch":
            return super().losses(these, those, risk)
        ours, theirs = these["raised"], those["raised"]
        one, either = (_BITS_SET[bits].sum(axis=-1) for bits in (ours ^ theirs, ours | theirs))
        return np.asarray(one / np.maximum(either, 1))

    def classes_in(self, decisions: Decisions) -> tuple[Classes, Classes]:
        images, bytes_ = np.nonzero(decisions["raised"])
        rows, bits = np.nonzero(np.unpackbits(decisions["raised"][images, bytes_, None], axis=-1))
        return images[rows], 8 * bytes_[rows] + bits

    def gives(self, decisions: Decisions, images: Classes, classes: Classes) -> Mask:
        return _is_set(decisions["raised"][images, classes // 8], classes)

    def _answers_with(self, scores: Scores, classes: Classes) -> Mask:
        return scores[..., classes] > self._cutoffs[classes]

    def describe(self, decision: Decisions, labels: tuple[str, ...]) -> str:
        return self._names_raised(decision, labels) or "no tags"


ONE_LABEL = OneLabel()


def task_of(metadata: ModelMetadata) -> Task:
    if metadata.task == ONE_LABEL.spec:
        return (
            LearnedOneLabel(metadata.gate)
            if metadata.gate.weights or metadata.gate.guard
            else ONE_LABEL
        )
    return ManyLabels(metadata) if metadata.task.is_multi_label else TopWithFlags(metadata)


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


def to_logits(scores: Scores, spec: TaskSpec) -> Floats:
    """Finite logits that give these scores again."""
    return _logit(scores) if spec.has_sigmoids else np.log(_positive(scores))


def _is_set(bytes_: NDArray[np.uint8], places: Classes) -> Mask:
    return np.asarray(bytes_ & (128 >> places % 8) != 0)


def _positive(chances: NDArray[np.floating]) -> Floats:
    return cast(Floats, np.maximum(chances, 1e-38, dtype=np.float64))


def _logit(chances: NDArray[np.floating]) -> Floats:
    """Finite also where a score in float32 has rounded to 0 or to 1."""
    return cast(Floats, np.log(_positive(chances) / np.maximum(1 - chances, 3e-8)))


def _sigmoid(log_odds: Floats) -> Floats:
    return cast(Floats, 1 / (1 + np.exp(-log_odds)))
