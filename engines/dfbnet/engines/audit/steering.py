"""Joins the controller to a running chain: `serve --max-disagreement`."""

from functools import partial

from pydantic import BaseModel, Field

from dfbnet.engines.audit.auditor import Auditor, OnResult
from dfbnet.engines.audit.controller import MIN_AUDIT_RATE, Controller
from dfbnet.engines.audit.sampling_bounds import RISK
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.thresholds import Thresholds


class SteeringInfo(BaseModel):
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


class Steering(Auditor):
    """Audits the answers that the controller asks for, and gives each request its thresholds."""

    def __init__(self, model: Model, costs: Costs, bound: float, audit_rate: float) -> None:
        super().__init__(model.bundle.manifest)
        self._controller = Controller(
            bound,
            (costs.outcome_ms[:-1] / costs.main_ms).tolist(),
            model.certificate.thresholds if model.certificate else None,
            audit_rate or MIN_AUDIT_RATE,
        )

    def thresholds(self) -> Thresholds | None:
        """None sends the request straight to the main stream, with `on_bypassed` as its hook."""
        return self._controller.thresholds()

    def on_bypassed(self, _: ImageRow) -> None:
        with self._lock:
            self._controller.note_bypassed()

    def _choose(self, row: ImageRow) -> OnResult | None:
        weight = self._controller.note_answer(len(row.scores) - 1, row.gate)
        return partial(self._note_result, weight) if weight else None

    def _note_result(self, weight: float, differs: bool | None) -> None:
        # To keep the promise, an audit that failed counts against the answer.
        self._controller.note_audit(weight, differs is not False)

    def info(self, compute_saved: float | None) -> SteeringInfo:
        with self._lock:
            now = self._controller
            return SteeringInfo(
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
            )
