"""Measures what the exits would change and save, with no effect on any answer: `serve --shadow`."""

import numpy as np
from pydantic import BaseModel, Field

from dfbnet.engines.audit.auditor import Auditor, OnResult
from dfbnet.engines.audit.steering import Steering
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.decision import fuse, outcomes
from dfbnet.engines.runtime.row import ImageRow


class ShadowInfo(BaseModel):
    """What would have happened without `--shadow`, since the load."""

    answers: list[int] = Field(description="How many each exit would give, with fusion last.")
    changed: float = Field(description="An exact count: every answer is compared.")
    disagreement: float | None
    compute_saved: float | None = Field(description="In time, net of branches and audits.")


class Shadow(Auditor):
    """It sees images that went through every exit, and plays the decision rule on their scores.

    `watcher` is shown the answers that would have been given, and steers or audits as in earnest.
    """

    def __init__(self, model: Model, costs: Costs | None, watcher: Auditor | None) -> None:
        super().__init__(model, watcher.risk if watcher else "disagreement")
        self._thresholds = model.thresholds
        self._watcher = watcher
        self._shares = (costs.outcome_ms / costs.main_ms).tolist() if costs else None
        self._by_exit = [0] * (self._exits + 1)
        # In runs of the main stream.
        self._spent = 0.0

    def _choose(self, row: ImageRow) -> OnResult | None:
        return lambda finding: self._count(1, finding)

    def on_answer(self, row: ImageRow) -> None:
        would_be, outcome, cost = self._rehearse(row)
        with self._lock:
            self._by_exit[outcome] += 1
            self._spent += cost
        if audit := super().on_answer(would_be):
            audit.finish(row.answer())

    def totals(self) -> tuple[list[int], float | None]:
        """The answers by exit, and their time in runs of the main stream, if that was measured."""
        with self._lock:
            return [*self._by_exit], self._spent if self._shares or self._exits == 1 else None

    def info(self) -> ShadowInfo:
        (by_exit, spent), changed = self.totals(), self.findings().changed
        answers = sum(by_exit)
        return ShadowInfo(
            answers=by_exit,
            changed=changed,
            disagreement=changed / answers if answers else None,
            compute_saved=1 - spent / answers if answers and spent is not None else None,
        )

    def _rehearse(self, row: ImageRow) -> tuple[ImageRow, int, float]:
        """The row as it would have left, with its outcome and its cost."""
        watcher, thresholds, last = self._watcher, self._thresholds, self._exits - 1
        if isinstance(watcher, Steering):
            if not (live := watcher.thresholds()):
                watcher.on_bypassed(row)
                return row, last, 1
            thresholds = live
        gates = ExitAnswers.from_scores(np.array(row.scores)[:, None], self._task).confidences
        outcome = int(outcomes(gates, thresholds)[0])
        would_be = ImageRow(row.pixels, thresholds, row.reply, scores=row.scores[: outcome + 1])
        would_be.result = fuse(row.scores) if outcome > last else row.scores[outcome]
        would_be.gate = gates.item(min(outcome, last), 0)
        audit = watcher and watcher.on_answer(would_be)
        if audit is would_be:
            # It was held back: another chain has spent the credit meanwhile.
            return self._rehearse(row)
        if audit:
            audit.finish(row.answer())
        return would_be, outcome, self._shares[last if audit else outcome] if self._shares else 1
