"""The top class, where its probability is above a cut: `--accept-above`."""

from collections.abc import Sequence
from typing import Any, cast, final

import numpy as np

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.bundle.task_spec import Curve
from dfbnet.engines.runtime.task import (
    Classes,
    Confidences,
    Decisions,
    Earlier,
    Floats,
    Mask,
    Scores,
    logit,
)
from dfbnet.engines.runtime.tasks.top_with_flags import TopWithFlags


@final
class ConfidenceCut(TopWithFlags):
    """An answer's *band* is the number of cuts that its top probability is above.

    Band 0 is not accepted, so its class does not count. An exit has two curves from its `clearance`
    to the log-odds that the full model agrees: one for band 0, and one for the others. They differ,
    since a small network's doubt says much less about the full model than its confidence does.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        self._cuts = np.array(metadata.task.accept_above)
        self.dtype = np.dtype([*self.dtype.descr, ("band", np.intp)])

    def decide(self, scores: Scores) -> Decisions:
        decisions = super().decide(scores)
        decisions["band"] = self._band(scores)
        return decisions

    def differ(self, these: Decisions, those: Decisions) -> Mask:
        other_class = (these["top"] != those["top"]) & (those["band"] > 0)
        other_flags = (these["raised"] != those["raised"]).any(axis=-1)
        return np.asarray((these["band"] != those["band"]) | other_class | other_flags)

    def is_accepted(self, scores: Scores) -> Mask:
        return cast(Mask, scores.max(axis=-1) > self._cuts[0])

    def fields(self, answer: Scores) -> dict[str, Any]:
        return self.spec.cut_fields(float(answer.max()))

    def clearance(self, scores: Scores) -> Floats:
        """In logits: about the distance to the nearest cut or, if accepted, to another class."""
        distances = np.abs(logit(scores.max(axis=-1, keepdims=True)) - logit(self._cuts))
        other_class = 1 / self._chances_of_top(scores, 1).max(axis=-1) - 1
        odds = np.exp(-distances).sum(axis=-1) + np.where(self.is_accepted(scores), other_class, 0)
        return cast(Floats, -np.log(odds))

    def fitted_gate(self, scores: Scores, sharpness: float, curves: Sequence[Curve]) -> Confidences:
        clearance = self.clearance(scores)
        under, over = (curve.slope * clearance + curve.offset for curve in curves)
        odds = np.exp(-np.where(self.is_accepted(scores), over, under).clip(-50, 50))
        return self._gate_from(odds, scores, self._log_odds(scores, sharpness))

    def _unguarded_gate_at(
        self, scores: Scores, exit_index: int, is_last: bool, earlier: Earlier
    ) -> Confidences:
        if is_last:
            return super()._unguarded_gate_at(scores, exit_index, is_last, earlier)
        curves = self.gate_spec.curves[exit_index]
        return self.fitted_gate(scores, self.sharpness(exit_index), curves)

    def classes_in(self, decisions: Decisions) -> tuple[Classes, Classes]:
        images = np.flatnonzero(decisions["band"])
        return images, decisions["top"][images]

    def gives(self, decisions: Decisions, images: Classes, classes: Classes) -> Mask:
        return np.asarray(
            super().gives(decisions, images, classes) & (decisions["band"][images] > 0)
        )

    def _answers_with(self, scores: Scores, classes: Classes) -> Mask:
        return super()._answers_with(scores, classes) & self.is_accepted(scores)[..., None]

    def describe(self, decision: Decisions, labels: tuple[str, ...]) -> str:
        band = int(decision["band"])
        side = f"above {self._cuts[band - 1]:g}" if band else "not accepted"
        return f"{super().describe(decision, labels)}, {side}"

    def _band(self, scores: Scores) -> Classes:
        return cast(Classes, (scores.max(axis=-1, keepdims=True) > self._cuts).sum(axis=-1))
