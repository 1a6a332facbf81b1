"""What the tasks share whose decision compares some classes with cutoffs."""

from abc import abstractmethod
from typing import cast

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.runtime.task import (
    CLOSED_GATE,
    Classes,
    Confidences,
    Decisions,
    Earlier,
    Floats,
    Mask,
    Scores,
    Task,
    logit,
    ranked,
    to_logits,
)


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
        self.cutoff_logits = np.where(self._cutoffs < 1, logit(self._cutoffs), np.inf)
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
        return self._gate_from(odds, scores, log_odds)

    def _gate_from(self, odds: Floats, scores: Scores, log_odds: Floats) -> Confidences:
        """From the `odds` of another decision, and the tests' `log_odds`."""
        if self.flag_labels:
            odds = odds + np.exp(log_odds[..., self.flag_tests]) @ self.flag_weights
            odds = odds + self._raises_a_flag(scores) / CLOSED_GATE
        gates: Confidences = np.maximum(1 / (1 + odds), CLOSED_GATE)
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
        return is_set(decisions["raised"][..., self.flag_tests // 8], self.flag_tests)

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
        log_odds = sharpness * (logit(scores[..., self.tested]) - self.cutoff_logits)
        if self.on_top.any():
            of_top = logit(self._chances_of_top(scores, sharpness)[..., self.tested])
            log_odds = np.where(self.on_top, of_top, log_odds)
        return log_odds.clip(-50, 50)

    def _chances_of_top(self, scores: Scores, sharpness: float) -> Floats:
        logits = to_logits(scores, self.spec)
        weights: Floats = np.exp(sharpness * (logits - logits.max(axis=-1, keepdims=True)))
        return cast(Floats, weights / weights.sum(axis=-1, keepdims=True))


def is_set(bytes_: NDArray[np.uint8], places: Classes) -> Mask:
    return np.asarray(bytes_ & (128 >> places % 8) != 0)
