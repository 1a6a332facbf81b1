"""The default task: the top class of a softmax."""

from typing import final

import numpy as np

from dfbnet.engines.bundle.task_spec import GateSpec
from dfbnet.engines.runtime import learned_gate
from dfbnet.engines.runtime.task import Confidences, Decisions, Earlier, JudgedRow, Scores, Task


class OneLabel(Task):
    """Softmax scores, the top class as the decision, and its probability as the gate."""

    def decide(self, scores: Scores) -> Decisions:
        return np.asarray(scores.argmax(-1))

    def gate(self, scores: Scores, sharpness: float = 1) -> Confidences:
        # This task's exits have their sharpness in their weights, as a temperature.
        top: Confidences = np.maximum.reduce(scores, axis=-1).astype(np.float64)
        return top

    def judge_one(
        self, scores: Scores, exit_index: int, is_last: bool, row: JudgedRow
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


ONE_LABEL = OneLabel()
