"""Which of a job's images go on to the full model, and what their rows then record."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from dfbnet.engines.budget.findings import Finding
from dfbnet.engines.budget.opening import base_thresholds, lowest_thresholds
from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.errors import BackendError, DfbnetError
from dfbnet.engines.evaluation.exit_answers import gates_of
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.jobs.backlog import MEMBER_OVERHEAD
from dfbnet.engines.jobs.bound.pacer import Pace, Pacer
from dfbnet.engines.jobs.bound.rounds import doubt_at
from dfbnet.engines.jobs.outcomes import Extent, Outcome, StoredAudit
from dfbnet.engines.jobs.shard_readers import InputRecord
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.decision import answers_by_outcome
from dfbnet.engines.runtime.row import ImageRow, Route
from dfbnet.engines.runtime.task import Scores, Task
from dfbnet.engines.runtime.thresholds import leaving_at

# Under the bound; outside it, at the model's thresholds; or a revisit, with the full model.
Policy: TypeAlias = Pace | Literal["fixed", "full"]

# A few members say little of the rest, so archives are assumed to hold at most this multiple.
_MOST_UNSEEN = 32


def audit_of(task: Task, risk: Risk, answer: Scores, full: Scores, chance: float) -> StoredAudit:
    finding = Finding.of(task, risk, answer, full)
    audit = StoredAudit(
        1 / chance, finding.loss, bool(finding.lost_flags), lost_flags=finding.lost_flags
    )
    if finding.loss:
        audit.false_flags = sorted({*task.flags_of(answer)} - {*task.flags_of(full)})
    return audit


class Auditing:
    """For a revisit: all images get the full model's answer, so none needs an audit."""

    def __init__(self, model: Model) -> None:
        self._model, self._task = model, model.chain.task
        self._last = model.chain.workspace.segments - 1

    def watch(self, records: Iterable[InputRecord]) -> Iterable[InputRecord]:
        """Sees the records on their way to the decoders."""
        return records

    def route(self) -> Route:
        return Route(leaving_at(self._last, self._last + 1), cpu_only=True)

    def complete(self, outcome: Outcome, row: ImageRow) -> None:
        """Adds to a finished row's outcome what the audits need to know."""
        if outcome.answer:
            task, scores = self._task, np.array(row.scores)
            gates = [*gates_of(scores[:, None], task)[:, 0], 1]
            each = map(task.probabilities, answers_by_outcome(task, scores), gates)
            outcome.tops = [(top := int(own.argmax()), own.item(top)) for own in each]


@dataclass(slots=True)
class _FirstAnswer:
    doubt: int
    chance: float
    is_gpu_decoded: bool
    audit: StoredAudit | None = None


class _Fixed(Auditing):
    """An audit only measures, so that each row is what the thresholds give."""

    def __init__(self, model: Model, audit_rate: float) -> None:
        super().__init__(model)
        self._audit_rate, self._risk = audit_rate, self._task.risk
        self._first_answers: dict[ImageRow, _FirstAnswer] = {}

    def route(self) -> Route:
        return Route(self._model.resolve(None), self._on_answer)

    def complete(self, outcome: Outcome, row: ImageRow) -> None:
        first = self._first_answers.pop(row, None)
        if answer := outcome.answer:
            answer.doubt, answer.audit = (first.doubt, first.audit) if first else (0, None)

    def _on_answer(self, row: ImageRow) -> bool:
        return self._draw(row, self._doubt_of(row), self._audit_rate)

    def _doubt_of(self, row: ImageRow) -> int:
        if len(row.scores) <= self._last or row.fused:
            return doubt_at(row.gate)
        # The full model's answer, but on pixels that may differ a little from the CPU's.
        return doubt_at(1) if isinstance(row.pixels, Jpeg) else 0

    def _draw(self, row: ImageRow, doubt: int, chance: float) -> bool:
        is_drawn = random.random() < chance
        if not (is_drawn or doubt):
            return False
        first = _FirstAnswer(doubt, chance, isinstance(row.pixels, Jpeg))
        self._first_answers[row] = first
        if is_drawn:
            row.reply = partial(self._compare_and_reply, first, row.reply)
        return is_drawn

    def _compare_and_reply(
        self, first: _FirstAnswer, reply: Callable[[ImageRow], None], row: ImageRow
    ) -> None:
        if row.withheld and not isinstance(row.result, DfbnetError):
            answer, full = row.withheld.scores, row.answer()
            first.audit = audit_of(self._task, self._risk, answer, full, first.chance)
            first.audit.ran_twice = first.is_gpu_decoded
        self._settle(row, first)
        reply(row)

    def _settle(self, row: ImageRow, first: _FirstAnswer) -> None:
        if not isinstance(row.result, BackendError):
            row.restore()


class _Bounded(_Fixed):
    """An audited image gets the full model's answer."""

    def __init__(
        self, model: Model, audit_rate: float, pace: Pace, extent: Callable[[], Extent]
    ) -> None:
        super().__init__(model, audit_rate)
        goal, self._pace, self._extent = pace.promise.goal, pace, extent
        self._risk = goal.risk
        self._pacer = Pacer(
            pace, base_thresholds(model, goal), lowest_thresholds(model), audit_rate
        )
        self._images = self._member_bytes = 0
        # For the pacer only. A lost update to the budget just changes the pace a little.
        self._lock = threading.Lock()

    def watch(self, records: Iterable[InputRecord]) -> Iterator[InputRecord]:
        for record in records:
            for outcome in record[0]:
                if (member := outcome.member) and not outcome.is_unchanged:
                    self._member_bytes += member.size + MEMBER_OVERHEAD
                    self._images += not outcome.skipped
            yield record

    def route(self) -> Route:
        with self._lock:
            (pacer := self._pacer).expect(self._expected_rows())
        return Route(pacer.budget.thresholds(), self._on_answer, cpu_only=pacer.audits_all)

    def complete(self, outcome: Outcome, row: ImageRow) -> None:
        first = self._first_answers.get(row)
        super().complete(outcome, row)
        if answer := outcome.answer:
            # The stake only falls, so the row was audited for at least this stake.
            answer.stake, answer.chance = self._pacer.stake, first.chance if first else 0

    def _expected_rows(self) -> int:
        extent, seen = self._extent(), self._images * self._pace.machines
        members = extent.archive_bytes * self._images // (self._member_bytes or 1)
        members = min(members - extent.members_done, _MOST_UNSEEN * seen)
        return self._pace.earlier_rows + extent.files + max(self._images, members)

    def _on_answer(self, row: ImageRow) -> bool:
        budget, index = self._pacer.budget, len(row.scores) - 1
        doubt = self._doubt_of(row)
        if doubt and self._draw(row, doubt, budget.audit_chance(index, row.gate)):
            return True
        budget.earn(self._task.flags_of(row.answer()) if index == self._last else ())
        return False

    def _settle(self, row: ImageRow, first: _FirstAnswer) -> None:
        if not (row.withheld and (audit := first.audit)):
            return
        audit.replaced = row.withheld.exit_index + 1
        self._pacer.budget.earn(self._task.flags_of(row.answer()))
        self._pacer.budget.settle(first.chance, audit.loss, audit.lost_flags)


def auditing_for(
    policy: Policy, model: Model, audit_rate: float, extent: Callable[[], Extent]
) -> Auditing:
    if isinstance(policy, Pace):
        return _Bounded(model, audit_rate, policy, extent)
    return _Fixed(model, audit_rate) if policy == "fixed" else Auditing(model)
