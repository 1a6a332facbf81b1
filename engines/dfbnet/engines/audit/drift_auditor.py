"""Audits a fixed share of the answers, and warns of drift: `serve --audit-rate`."""

import logging
import random
from copy import copy
from functools import partial

from pydantic import BaseModel, Field

from dfbnet.engines.audit.auditor import Auditor, Finding, OnResult
from dfbnet.engines.audit.drift import DriftMonitor
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.row import ImageRow

log = logging.getLogger(__name__)


class AuditInfo(BaseModel):
    rate: float
    sampled: int = Field(description="Answers that were compared with the main stream's.")
    audited: int = Field(description="The early ones among them, which went on to the last exit.")
    pending: int
    dropped: int
    disagreements: int
    disagreement: float | None = Field(description="Over all answers, since the start.")
    interval: tuple[float, float] = Field(description="At 95%.")
    bound: float | None
    alarm: bool


class DriftAuditor(Auditor):
    """Samples all answers alike, so its rate is over all answers, as the certificate's is.

    Only early ones cost anything: for the others, the main stream has already run.
    """

    def __init__(self, model: Model, rate: float) -> None:
        super().__init__(model)
        self._name = model.bundle.manifest.name
        self._rate = rate
        self._pending = self._audited = self._dropped = 0

        certificate = model.certificate
        if certificate and certificate.risk == "disagreement":
            self._monitor = DriftMonitor(certificate.bound)
        else:
            self._monitor = DriftMonitor(None)
            log.warning(
                "%s has no certificate for disagreement, so audits report it but cannot raise an "
                "alarm; `dfbnet calibrate --max-disagreement` gives one",
                self._name,
            )

    def info(self) -> AuditInfo:
        with self._lock:
            monitor = copy(self._monitor)
            audited, pending, dropped = self._audited, self._pending, self._dropped
        # The interval is slow, and under the lock it would stall the chains.
        return AuditInfo(
            rate=self._rate,
            sampled=monitor.samples,
            audited=audited,
            pending=pending,
            dropped=dropped,
            disagreements=monitor.disagreements,
            disagreement=monitor.rate,
            interval=monitor.interval,
            bound=monitor.bound,
            alarm=monitor.alarm,
        )

    def _choose(self, row: ImageRow) -> OnResult | None:
        if random.random() >= self._rate:
            return None
        self._pending += 1
        image = row.pixels.content if isinstance(row.pixels, Jpeg) else row.pixels.tobytes()
        return partial(self._note_result, hash(image), len(row.scores) < self._exits)

    def _note_result(self, image: int, was_early: bool, finding: Finding | None) -> None:
        self._pending -= 1
        self._count(1 / self._rate, finding)
        if finding is None:
            self._dropped += 1
            return
        self._audited += was_early
        if (monitor := self._monitor).observe(finding.loss > 0, image):
            log.warning(
                "%s",
                f"Drift in {self._name}: disagreement with the main stream has passed the "
                f"certified {monitor.bound:.2%} ({monitor.disagreements} of {monitor.samples} "
                "sampled answers since the start). Calibrate on recent traffic, or serve with "
                "--max-disagreement or --main-only",
            )
