"""Checks a share of the served answers against the main stream: `serve --audit-rate`."""

import logging
import random
import threading
from functools import partial

from pydantic import BaseModel, Field

from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.task import ONE_LABEL
from dfbnet.server.audit.drift import DriftMonitor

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


class Auditor:
    """Samples all answers alike, so its rate is over all answers, as the certificate's is.

    Only early ones cost anything: for the others, the main stream has already run. All but `info`
    is for the chains' threads.
    """

    def __init__(self, model: Model, rate: float) -> None:
        self._rate = rate
        self._manifest = model.bundle.manifest
        self._pending = self._audited = self._dropped = 0
        self._lock = threading.Lock()

        certificate = model.certificate
        if certificate and certificate.risk == "disagreement":
            self._monitor = DriftMonitor(certificate.bound)
        else:
            self._monitor = DriftMonitor(None)
            log.warning(
                "%s has no certificate for disagreement, so audits report it but cannot raise an "
                "alarm; `dfbnet calibrate --max-disagreement` gives one",
                self._manifest.name,
            )

    def note_answer(self, row: ImageRow) -> ImageRow | None:
        if random.random() >= self._rate:
            return None
        image = hash(row.pixels.tobytes())
        with self._lock:
            if len(row.scores) == self._manifest.exits:
                self._observe(image, bool(row.answer().argmax() != row.scores[-1].argmax()))
                return None
            self._pending += 1
        return row.compared_with_main_stream(ONE_LABEL, partial(self._finish, image))

    def info(self) -> AuditInfo:
        monitor = self._monitor
        return AuditInfo(
            rate=self._rate,
            # First, so that the others are complete whenever this reads 0.
            pending=self._pending,
            sampled=monitor.samples,
            audited=self._audited,
            dropped=self._dropped,
            disagreements=monitor.disagreements,
            disagreement=monitor.rate,
            interval=monitor.interval,
            bound=monitor.bound,
            alarm=monitor.alarm,
        )

    def _finish(self, image: int, differs: bool | None) -> None:
        with self._lock:
            if differs is None:
                self._dropped += 1
            else:
                self._audited += 1
                self._observe(image, differs)
            self._pending -= 1

    def _observe(self, image: int, differs: bool) -> None:
        monitor = self._monitor
        if monitor.observe(differs, image):
            log.warning(
                "%s",
                f"Drift in {self._manifest.name}: disagreement with the main stream has passed the "
                f"certified {monitor.bound:.2%} ({monitor.disagreements} of {monitor.samples} "
                "sampled answers since the start). Calibrate on recent traffic, or serve with "
                "--max-disagreement or --main-only",
            )
