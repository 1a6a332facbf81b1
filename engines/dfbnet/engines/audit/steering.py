"""Joins the controller to a running chain: `serve --max-disagreement`."""

import logging
from functools import partial

from pydantic import BaseModel, Field

from dfbnet.engines.audit.auditor import Auditor, Finding, OnResult
from dfbnet.engines.audit.controller import Controller
from dfbnet.engines.audit.sampling_bounds import RISK
from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.thresholds import Thresholds

log = logging.getLogger(__name__)


class FlagSteeringInfo(BaseModel):
    label: str
    min_recall: float
    slack: float = Field(
        description="Lost flags stay under 1 - `min_recall` of the main stream's, plus this, "
        "plus any that are lost in flight."
    )
    credit: float = Field(description="Lost flags in hand. At 0 the exits close.")
    kept: int = Field(description="Answers that raised it.")
    lost: float = Field(description="How many more should have, as the audits estimate it.")
    recall: float | None


class SteeringInfo(BaseModel):
    risk: Risk = Field(description="What `bound`, `changed` and `disagreement` count.")
    bound: float
    slack: float = Field(
        description="Changed answers stay under `bound` times `answers` plus this."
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
        costs: Costs,
        max_disagreement: float | None,
        min_recall: float | None,
        audit_rate: float,
    ) -> None:
        manifest, start = model.bundle.manifest, model.certificate
        goal = Goal.for_task(manifest.task, max_disagreement, min_recall, 1 - RISK, start)
        super().__init__(model, goal.risk)
        if start and start.risk == "tag_mismatch" != goal.risk:
            log.warning(
                "%s is certified for the tags in common, and --max-disagreement holds whole sets "
                "of tags, so it starts closed; --min-recall holds what is certified",
                manifest.name,
            )
            start = None
        self._controller = Controller(
            goal.bound,
            (costs.outcome_ms[:-1] / costs.main_ms).tolist(),
            start.thresholds if start else None,
            audit_rate,
            laxest=laxest_thresholds(model),
            flags=len(manifest.task.flags),
            min_recall=goal.min_recall or 1,
        )

    def thresholds(self) -> Thresholds | None:
        """None sends the request straight to the main stream, with `on_bypassed` as its hook."""
        return self._controller.thresholds()

    def on_bypassed(self, row: ImageRow) -> None:
        with self._lock:
            self._controller.note_flags(self._task.flags_of(row.answer()))
            self._controller.note_bypassed()

    def _choose(self, row: ImageRow) -> OnResult | None:
        task, exit_index, flag_chance = self._task, len(row.scores) - 1, 0.0
        if task.flag_labels:
            self._controller.note_flags(task.flags_of(row.answer()))
            flag_chance = float(task.flag_chance(row.answer(), exit_index))
        weight = self._controller.note_answer(exit_index, row.gate, flag_chance)
        return partial(self._note_result, weight) if weight else None

    def _note_result(self, weight: float, finding: Finding | None) -> None:
        # To keep the promise, an audit that failed counts against the answer.
        finding = finding or Finding(1, [*range(len(self._task.flag_labels))])
        self._controller.note_audit(weight, finding.loss, finding.lost_flags)

    def info(self, compute_saved: float | None) -> SteeringInfo:
        with self._lock:
            now = self._controller
            flags = [
                FlagSteeringInfo(
                    label=label,
                    min_recall=now.min_recall,
                    slack=now.flag_slack,
                    **vars(flag),
                    recall=flag.kept / (flag.kept + flag.lost) if flag.kept or flag.lost else None,
                )
                for label, flag in zip(self._task.flag_labels, now.flags, strict=True)
            ]
            return SteeringInfo(
                risk=self._risk,
                bound=now.bound,
                slack=now.slack,
                confidence=1 - RISK,
                credit=now.credit,
                bypassing=now.thresholds() is None,
                answers=now.answers,
                bypassed=now.bypassed,
                audits=now.audits,
                pending=now.pending,
                changed=now.changed,
                disagreement=now.changed / now.answers if now.answers else None,
                interval=now.changed_interval(),
                compute_saved=compute_saved,
                flags=flags,
            )


def laxest_thresholds(model: Model) -> Thresholds:
    """Below these a class would collapse, or an exit could answer with a flag of its own."""
    manifest, least = model.bundle.manifest, model.chain.task.least_threshold
    guarded = manifest.certificate and manifest.certificate.laxest_thresholds
    return (*(max(least, item) for item in (guarded or (0.0,) * manifest.exits)[:-1]), 0.0)
