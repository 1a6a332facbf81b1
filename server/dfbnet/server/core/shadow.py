"""Measures what the exits would change and save, with no effect on any answer: `serve --shadow`."""

import threading

import numpy as np
from pydantic import BaseModel, Field

from dfbnet.engines.budget.auditor import Auditor
from dfbnet.engines.budget.findings import Finding, Findings
from dfbnet.engines.evaluation.exit_answers import gates_of
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.decision import answers_by_outcome, outcomes
from dfbnet.engines.runtime.row import ImageRow
from dfbnet.engines.runtime.task import Scores
from dfbnet.server.core.time_budget import TimeBudget


class ShadowInfo(BaseModel):
    """What would have happened without `--shadow`, since the load."""

    answers: list[int] = Field(description="How many each exit would give, with fusion last.")
    changed: float = Field(description="An exact count: every answer is compared.")
    disagreement: float | None
    compute_saved: float | None = Field(description="In time, net of branches and audits.")


class Shadow:
    """Replays the decision rule on the scores of images that went through every exit.

    The `auditor` is shown the answers that would have been given, and acts as it would in service.
    """

    def __init__(self, model: Model, time: TimeBudget | None, auditor: Auditor | None) -> None:
        self._model, self._time, self._auditor = model, time, auditor
        self._last = model.bundle.manifest.exits - 1
        self._lock = threading.Lock()
        self._findings = Findings()
        self._by_exit = [0] * (self._last + 2)
        # In runs of the full model.
        self._spent = 0.0

    def on_answer(self, row: ImageRow) -> bool:
        risk = self._auditor.risk if self._auditor else "disagreement"
        with self._lock:
            answer, outcome, reached = self._replay(row)
            self._by_exit[outcome] += 1
            self._spent += self._time.pay(reached) if self._time else 1
            self._findings.answers += 1
            self._findings.add(Finding.of(self._model.chain.task, risk, answer, row.answer()), 1)
        return False

    def totals(self) -> tuple[list[int], float | None, Findings]:
        """The answers by exit, and their time in runs of the full model, if that was measured."""
        with self._lock:
            spent = self._spent if self._time or not self._last else None
            return [*self._by_exit], spent, self._findings.copy()

    def info(self) -> ShadowInfo:
        by_exit, spent, findings = self.totals()
        answers = sum(by_exit)
        return ShadowInfo(
            answers=by_exit,
            changed=findings.changed,
            disagreement=findings.changed / answers if answers else None,
            compute_saved=1 - spent / answers if answers and spent is not None else None,
        )

    def _replay(self, row: ImageRow) -> tuple[Scores, int, int | None]:
        """The would-be answer, its outcome, and the last exit that would run: None if bypassed."""
        auditor, last, full = self._auditor, self._last, row.answer()
        if auditor and auditor.budget and self._time and self._time.bypasses(auditor.budget):
            auditor.note_bypassed()
            auditor.choose(full, last, row.gate, is_exact=True)
            return full, last, None
        gates = gates_of(np.array(row.scores)[:, None], self._model.chain.task)
        thresholds = auditor.route().thresholds if auditor else self._model.thresholds
        outcome = int(outcomes(gates, thresholds)[0])
        answer = answers_by_outcome(self._model.chain.task, row.scores)[outcome]
        index = min(outcome, last)
        if auditor and (audit := auditor.choose(answer, index, gates.item(index), outcome == last)):
            auditor.settle(audit, answer, full)
            return (full, last, last) if auditor.budget else (answer, outcome, last)
        return answer, outcome, outcome
