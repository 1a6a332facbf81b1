"""Rules on a model's raw outputs, which keep some images: `--keep-if`, and `--raw` with no rule."""

from collections.abc import Sequence
from typing import Any, cast, final

import numpy as np

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.bundle.task_spec import KEPT, Curve
from dfbnet.engines.runtime.task import (
    CLOSED_GATE,
    Classes,
    Confidences,
    Decisions,
    Earlier,
    Floats,
    JudgedRow,
    Mask,
    Scores,
    Task,
    Tensor,
    sigmoid,
)

# In logits. It keeps a gate below 1.
_SUREST = 30


@final
class Filter(Task):
    """The decision is one of two classes, dropped and kept, and the second is a flag.

    A row of scores is the model's outputs, side by side. An early exit estimates those that the
    rules read, for its gate alone: its *answer* is a row of NaN, for which no rule holds. So no
    exit can keep an image, at any threshold, and no estimate can be taken for an output.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        self.spec, self.gate_spec = spec, gate = metadata.task, metadata.gate
        self.flag_labels = tuple(metadata.labels[flag.class_id] for flag in spec.flags)
        self.flag_weights = np.array(gate.flag_weights or [1.0] * len(spec.flags))
        self._weight = float(self.flag_weights.sum())
        starts = {name: columns.start for name, columns in spec.columns.items()}
        # For each rule.
        self.columns = np.array([starts[rule.output] + rule.index for rule in spec.rules], np.intp)
        self.signs = np.array([1.0 if rule.comparison == ">" else -1.0 for rule in spec.rules])
        self.values = np.array([rule.value for rule in spec.rules])

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def margins(self, scores: Scores) -> Floats:
        """By how much each rule holds, in its output's own units."""
        return cast(Floats, (scores[..., self.columns] - self.values) * self.signs)

    def is_kept(self, scores: Scores) -> Mask:
        return cast(Mask, (self.margins(scores) > 0).all(axis=-1))

    def decide(self, scores: Scores) -> Decisions:
        return np.asarray(self.is_kept(scores), np.intp)

    def early_answer(self, scores: Scores) -> Scores:
        return scores + np.float32(np.nan)

    def gate(self, scores: Scores, sharpness: float = 1) -> Confidences:
        """The full model's, which is never in doubt."""
        return np.where(np.abs(scores).max(axis=-1) < np.inf, np.float64(1), np.float64(np.nan))

    def gate_of_margins(self, margins: Floats, curves: Sequence[Curve]) -> Confidences:
        """1 / (1 + (1 + the flag's weight) * the odds that the full model keeps the image).

        A rule's curve turns its estimated margin into the log-odds that it holds.
        """
        slopes, offsets = np.array([(curve.slope, curve.offset) for curve in curves]).T
        log_odds = (margins * slopes + offsets).clip(-_SUREST, _SUREST)
        kept = np.exp(np.log(sigmoid(log_odds)).sum(axis=-1))
        return cast(Confidences, np.maximum((1 - kept) / (1 + self._weight * kept), CLOSED_GATE))

    def _unguarded_gate_at(
        self, scores: Scores, exit_index: int, is_last: bool, earlier: Earlier
    ) -> Confidences:
        if is_last:
            return self.gate(scores)
        curves = self.gate_spec.curves[exit_index]
        # The product is NaN where a score is not finite.
        return self.gate_of_margins(self.margins(scores), curves) * self.gate(scores)

    def judge(
        self, batch: Scores, exit_index: int, is_last: bool, rows: Sequence[JudgedRow]
    ) -> tuple[Classes, Confidences]:
        return self.decide(batch) * is_last, self.gate_at(batch, exit_index, is_last)

    def probabilities(self, answer: Scores, gate: float) -> Scores:
        if np.isnan(answer[0]):
            # An image that was ruled out has "dropped" on top, whatever threshold let it leave.
            kept = min(0.5, (1 - gate) / (1 + self._weight * gate))
        else:
            kept = float(self.is_kept(answer))
        return np.array([1 - kept, kept], np.float32)

    def must_be_exact(self, top: int) -> bool:
        return top == KEPT and bool(self.spec.rules)

    def fields(self, answer: Scores) -> dict[str, Any]:
        outputs = None if np.isnan(answer[0]) else self.spec.named(answer.tolist())
        return {"kept": bool(self.is_kept(answer)), "outputs": outputs}

    def classes_in(self, decisions: Decisions) -> tuple[Classes, Classes]:
        """None, so nothing is guarded: the one class that can be lost has its recall proved."""
        return np.zeros(0, np.intp), np.zeros(0, np.intp)

    def flagged(self, decisions: Decisions) -> Mask:
        return np.asarray(decisions[..., None] == np.full(len(self.flag_labels), KEPT))

    def tags(self, scores: Scores) -> list[int]:
        return [KEPT] * len(self.flags_of(scores))
