"""Joins the controller to a running chain: `serve --max-disagreement`."""

import logging
from functools import partial

from pydantic import BaseModel, Field

from dfbnet.engines.audit.auditor import Auditor, Finding, OnResult
from dfbnet.engines.audit.controller import Controller
from dfbnet.engines.audit.ledger import Ledger
from dfbnet.engines.audit.sampling_bounds import RISK
from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.row import ImageRow
from dfbnet.engines.runtime.thresholds import Thresholds

log = logging.getLogger(__name__)


class FlagSteeringInfo(BaseModel):
    label: str
    min_recall: float
    slack: float = Field(
        description="Lost flags stay under 1 - `min_recall` of the main stream's, plus this, "
        "plus any that are lost while an audit is on its way."
    )
    credit: float = Field(description="Lost flags in hand. At 0 the exits close.")
    kept: int = Field(description="Answers that raised it.")
    lost: float = Field(description="How many more should have, as the audits estimate it.")
    recall: float | None


class SteeringInfo(BaseModel):
    risk: Risk = Field(description="What `bound`, `changed` and `disagreement` count.")
    bound: float
    slack: float = Field(
        description="Changed answers, those in flight too, stay under `bound` times `answers` plus "
        "this."
    )
    confidence: float = Field(description="Of that promise, and of `interval`.")
    credit: float = Field(description="Changed answers in hand. At 0 the exits close.")
    bypassing: bool = Field(description="Requests now go straight to the main stream.")
    answers: int
    bypassed: int
    audits: int
    pending: int
    changed: float = Field(description="How many answers changed, as the audits estimate it.")
    disagreement: float | None = Field(description="That, as a share of `answers`.")
    interval: tuple[float, float] = Field(description="It holds however often it is read.")
    compute_saved: float | None = Field(description="In time, net of branches and audits.")
    flags: list[FlagSteeringInfo]


class Steering(Auditor):
    """Audits the answers that the controller asks for, and gives each request its thresholds."""

    def __init__(
        self,
        model: Model,
        costs: Costs | None,
        max_disagreement: float | None,
        min_recall: float | None,
        audit_rate: float,
        ledger: Ledger,
    ) -> None:
        """It goes on with the ledger's account, if that is for the same model and the same goal."""
        manifest = model.bundle.manifest
        goal = Goal.for_task(
            manifest.task, max_disagreement, min_recall, 1 - RISK, model.certificate
        )
        super().__init__(model, goal.risk)
        self._ledger, self._lock = ledger, ledger.lock
        self._subject = f"{manifest.model_id} {goal}"
        self._segments = " ".join(model.segment_hashes)
        start = _certified_start(model, goal)
        with self._lock:
            kept = ledger.account
            self._controller = Controller(
                goal.bound,
                (costs.outcome_ms[:-1] / costs.main_ms).tolist() if costs else [1],
                start,
                audit_rate,
                laxest=laxest_thresholds(model),
                flags=len(manifest.task.flags),
                min_recall=goal.min_recall or 1,
                account=kept if kept and kept.subject == self._subject else None,
            )

    def go_live(self) -> None:
        """Only now, as a reload that fails must leave the account as it was."""
        ledger, account = self._ledger, self._controller.account
        with self._lock:
            if account is not ledger.account:
                if ledger.account:
                    log.info("Steering opens a new account, as the model or the bound is another")
                elif ledger.is_lost:
                    account.credit = 0
            elif account.exits != self._segments:
                self._controller.start_new_exits()
            account.subject, account.exits, ledger.account = self._subject, self._segments, account
            ledger.save()

    def thresholds(self) -> Thresholds | None:
        """None sends the request straight to the main stream, with `on_bypassed` as its hook."""
        return self._controller.thresholds()

    def level(self) -> float:
        """The emptiest credit. At 1 the thresholds are the starting ones."""
        return self._controller.level()

    def on_bypassed(self, row: ImageRow) -> None:
        with self._lock:
            self._controller.note_flags(self._task.flags_of(row.answer()))
            self._controller.note_bypassed()
            self._findings.answers += 1

    def _holds_back(self, row: ImageRow) -> bool:
        return not self._controller.may_leave_early()

    def _choose(self, row: ImageRow) -> OnResult | None:
        task, exit_index, flag_chance = self._task, len(row.scores) - 1, 0.0
        if task.flag_labels:
            self._controller.note_flags(task.flags_of(row.answer()))
            flag_chance = float(task.flag_chance(row.answer(), exit_index))
        weight = self._controller.note_answer(exit_index, row.gate, flag_chance)
        if not weight:
            return None
        # Before the answer is sent, so that no kill can lose this audit.
        self._ledger.save()
        return partial(self._note_result, weight)

    def _note_result(self, weight: float, finding: Finding | None) -> None:
        # To keep the promise, an audit that failed counts against the answer.
        finding = finding or Finding(1, [*range(len(self._task.flag_labels))])
        self._controller.note_audit(weight, finding.loss, finding.lost_flags)
        self._count(weight, finding)
        self._ledger.save()

    def info(self, compute_saved: float | None) -> SteeringInfo:
        with self._lock:
            now, account = self._controller, self._controller.account
            flags = [
                FlagSteeringInfo(
                    label=label,
                    min_recall=now.min_recall,
                    slack=now.flag_slack,
                    **vars(flag),
                    recall=flag.kept / (flag.kept + flag.lost) if flag.kept or flag.lost else None,
                )
                for label, flag in zip(self._task.flag_labels, account.flags, strict=True)
            ]
            return SteeringInfo(
                risk=self.risk,
                bound=now.bound,
                slack=now.slack,
                confidence=1 - RISK,
                credit=account.credit,
                bypassing=now.thresholds() is None,
                answers=account.answers,
                bypassed=account.bypassed,
                audits=account.audits,
                pending=account.pending,
                changed=account.changed,
                disagreement=account.changed / account.answers if account.answers else None,
                interval=now.changed_interval(),
                compute_saved=compute_saved,
                flags=flags,
            )


def _certified_start(model: Model, goal: Goal) -> Thresholds | None:
    """The certified thresholds, unless what they were proved for is looser than the goal."""
    if not (proved := model.certificate):
        return None
    # An answer with the same tags has them all in common.
    is_comparable = proved.risk in (goal.risk, "disagreement")
    keeps_flags = (proved.min_recall or 0) >= (goal.min_recall or 0)
    if is_comparable and proved.bound <= goal.bound and keeps_flags:
        return proved.thresholds
    log.warning(
        "%s is certified for %s, which does not show %s, so steering starts closed",
        model.bundle.manifest.name,
        Goal(proved.risk, proved.bound, proved.confidence, proved.min_recall),
        goal,
    )
    return None


def laxest_thresholds(model: Model) -> Thresholds:
    """Below these a class would collapse, or an exit could answer with a flag of its own."""
    manifest, least = model.bundle.manifest, model.chain.task.least_threshold
    guarded = manifest.certificate and manifest.certificate.laxest_thresholds
    return (*(max(least, item) for item in (guarded or (0.0,) * manifest.exits)[:-1]), 0.0)
