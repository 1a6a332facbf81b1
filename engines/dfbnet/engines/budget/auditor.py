"""Joins an error budget to running chains: it routes their rows, and audits some of the answers."""

import logging
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from dfbnet.engines.budget.budget_file import BudgetFile
from dfbnet.engines.budget.findings import Finding, Findings
from dfbnet.engines.budget.opening import budget_of, is_certified
from dfbnet.engines.budget.policy import default_goal
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.errors import BackendError, DfbnetError
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.row import ImageRow, Route
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.thresholds import (
    ThresholdsLike,
    leave_defaults,
    parse_thresholds,
    resolve_thresholds,
)

log = logging.getLogger(__name__)

# This many of a chain's largest batches may be answered while an audit is pending, which gives a
# later segment's batch time to fill.
_BATCHES_IN_FLIGHT = 8


@dataclass(slots=True, eq=False)
class Audit:
    chance: float
    # Also in the uniform sample: the random draw was below the minimum audit rate.
    is_sampled: bool


@dataclass
class SampleCounts:
    """Counts since the load, over a uniform sample of the exits' answers before any correction."""

    sampled: int = 0
    disagreements: int = 0
    # Audits, sampled or not, for which the full model failed.
    dropped: int = 0


class Auditor:
    """Chains may share an auditor. With no goal it only measures, and changes no answer."""

    def __init__(
        self,
        model: Model,
        goal: Goal | None,
        file: BudgetFile,
        audit_rate: float | None = None,
        chains: int = 1,
    ) -> None:
        self._model, self._task, self._file = model, model.chain.task, file
        self._last = model.bundle.manifest.exits - 1
        self.flag_labels = self._task.flag_labels
        self.budget = budget_of(model, goal, file, audit_rate) if goal else None
        self.risk = goal.risk if goal else "disagreement"
        self.audit_rate = self.budget.terms.audit_rate if self.budget else audit_rate or 0
        self.in_flight = _BATCHES_IN_FLIGHT * model.chain.workspace.batches[0] * chains
        self.findings, self.sample = Findings(), SampleCounts()
        # The oldest first, each with what `_unaudited` was when it began.
        self.pending: dict[Audit, int] = {}
        self._unaudited = 0

    @classmethod
    def by_default(cls, model: Model, user: str, place: Path | None = None) -> Self | None:
        """A live auditor, if the bundle runs under a budget. The caller must close it."""
        if model.main_only or not (goal := default_goal(model.bundle)):
            return None
        file = BudgetFile.of(user, place or model.bundle.folder, model.bundle.manifest, goal)
        (auditor := cls(model, goal, file)).go_live()
        return auditor

    @property
    def lock(self) -> AbstractContextManager[bool]:
        """Held around the budget, the findings, the sample and what is pending."""
        return self._file.lock

    def go_live(self) -> None:
        """Separate from construction, since a reload that fails must leave the budget as it was."""
        if not (budget := self.budget):
            return
        model, certified = self._model, is_certified(self._model, budget.goal)
        with self.lock:
            budget.take_over(" ".join(model.segment_hashes), certified)
        if self._last and not certified and not budget.level():
            log.warning(
                "%s has no certificate for %s on this device, so its exits start closed, and open "
                "as its error budget grows. `dfbnet calibrate` makes one",
                *(model.bundle.manifest.name, budget.goal),
            )

    def close(self) -> None:
        self._file.close()

    def route(self, own: ThresholdsLike = None) -> Route:
        """The route of the next rows. Rows with their `own` thresholds are outside the bound."""
        budget, fixed = self.budget, self._model.thresholds
        if not budget:
            resolved = resolve_thresholds(own, fixed)
            return Route(resolved, self.on_answer if resolved == fixed else None)
        live = budget.thresholds()
        if own is None or leave_defaults(parse_thresholds(own, live)):
            return Route(live, self.on_answer, cpu_only=not budget.level())
        return Route(resolve_thresholds(own, live))

    def on_answer(self, row: ImageRow, exit_index: int | None = None) -> bool:
        """The chain's hook."""
        exit_index = len(row.scores) - 1 if exit_index is None else exit_index
        is_exact = exit_index == self._last and not (row.fused or isinstance(row.pixels, Jpeg))
        audit = self.choose(row.answer(), exit_index, row.gate, is_exact)
        if audit:
            row.reply = partial(self._settle_and_reply, audit, row.reply)
        return audit is not None

    def on_bypassed(self, row: ImageRow) -> bool:
        """The hook of a chain that has the full model alone."""
        self.note_bypassed()
        return self.on_answer(row, self._last)

    def note_bypassed(self) -> None:
        if self.budget:
            with self.lock:
                self.budget.state.bypassed += 1

    def choose(self, answer: Scores, exit_index: int, gate: float, is_exact: bool) -> Audit | None:
        """Sees every answer before it is given. An audit must then be settled."""
        budget, draw = self.budget, random.random()
        raised = self._task.flags_of(answer) if exit_index == self._last else ()
        with self.lock:
            if is_exact or draw >= (chance := self._chance(exit_index, gate)):
                self._unaudited += not is_exact
                self.sample.sampled += draw < self.audit_rate
                self.findings.answers += 1
                if budget:
                    budget.earn(raised)
                return None
            self.pending[audit := Audit(chance, draw < self.audit_rate)] = self._unaudited
            if budget:
                budget.state.pending += 1
            return audit

    def settle(self, audit: Audit, withheld: Scores, full: Scores | None) -> None:
        """With no answer from the full model, the audit counts as a change of every kind."""
        task, budget = self._task, self.budget
        finding, raised = Finding(1, [*range(len(task.flag_labels))]), []
        if full is not None:
            finding, raised = Finding.of(task, self.risk, withheld, full), task.flags_of(full)
        with self.lock:
            del self.pending[audit]
            self.findings.answers += 1
            if full is None:
                self.sample.dropped += 1
            else:
                self.findings.add(finding, 1 / audit.chance - bool(budget))
                self.sample.sampled += audit.is_sampled
                self.sample.disagreements += audit.is_sampled and finding.loss > 0
            if not budget:
                return
            state, had_alarm = budget.state, budget.state.alarm
            state.pending -= 1
            state.audits += 1
            budget.earn(raised)
            budget.settle(audit.chance, finding.loss, finding.lost_flags)
            is_new_alarm = state.alarm and not had_alarm
        if finding.loss and not budget.level():
            self._file.save_soon()
        if is_new_alarm:
            log.warning(
                "Drift in %s: audits have emptied its error budget, so more images go to the full "
                "model. The bound still holds. Run `dfbnet optimize` on recent traffic",
                self._model.bundle.manifest.name,
            )

    def _chance(self, exit_index: int, gate: float) -> float:
        if not self.budget:
            return self.audit_rate
        if self.pending and self._unaudited - next(iter(self.pending.values())) >= self.in_flight:
            return 1
        return self.budget.audit_chance(exit_index, gate)

    def _settle_and_reply(
        self, audit: Audit, reply: Callable[[ImageRow], None], row: ImageRow
    ) -> None:
        assert row.withheld
        full = None if isinstance(row.result, DfbnetError) else row.result
        try:
            self.settle(audit, row.withheld.scores, full)
            if not (self.budget or isinstance(row.result, BackendError)):
                row.restore()
        finally:
            reply(row)


def route_of(model: Model, auditor: Auditor | None, own: ThresholdsLike = None) -> Route:
    return auditor.route(own) if auditor else Route(model.resolve(own))
