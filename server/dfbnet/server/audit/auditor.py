"""Checks a share of the served answers against the main stream, in idle time."""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias

from pydantic import BaseModel, Field

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.decision import Scores
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at
from dfbnet.server.audit.drift import DriftMonitor

log = logging.getLogger(__name__)

# Runs one image through the chain, once the server is idle.
Rerun: TypeAlias = Callable[[Pixels, Thresholds], Awaitable[Scores]]

_BACKLOG_BYTES = 32 * 2**20
_BACKLOG_ROWS = 4096


class AuditInfo(BaseModel):
    rate: float
    sampled: int = Field(description="Answers that were compared with the main stream's.")
    audited: int = Field(description="The early ones among them, which were run again.")
    pending: int
    dropped: int
    disagreements: int
    disagreement: float | None = Field(description="Over all answers, since the start.")
    interval: tuple[float, float] = Field(description="At 95%.")
    bound: float | None
    alarm: bool


class Auditor:
    """Samples all answers alike, so its rate is over all answers, as the certificate's is.

    Only early ones cost anything: for the others, the main stream has already run. They wait in
    the same queue all the same, or load would drop only early ones and flatter the rate.
    """

    def __init__(self, model: Model, rate: float, rerun: Rerun) -> None:
        self._model = model
        self._rate = rate
        self._rerun = rerun
        self._manifest = model.bundle.manifest
        fitting = _BACKLOG_BYTES // math.prod(self._manifest.preprocessing.shape)
        self._backlog = asyncio.Queue[ImageRow](max(1, min(_BACKLOG_ROWS, fitting)))
        self._in_hand = 0
        self._audited = 0
        self._dropped = 0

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

    def offer(self, rows: Iterable[ImageRow]) -> None:
        for row in rows:
            if row.thresholds == self._model.thresholds and random.random() < self._rate:
                try:
                    self._backlog.put_nowait(row)
                except asyncio.QueueFull:
                    self._dropped += 1

    async def run(self) -> None:
        while True:
            row = await self._backlog.get()
            self._in_hand = 1
            try:
                main = await self._main_scores(row)
            except DfbnetError:
                self._dropped += 1
                continue
            finally:
                self._in_hand = 0
            if self._monitor.observe(bool(row.answer().argmax() != main.argmax())):
                self._warn()

    def info(self) -> AuditInfo:
        monitor = self._monitor
        return AuditInfo(
            rate=self._rate,
            sampled=monitor.samples,
            audited=self._audited,
            pending=self._backlog.qsize() + self._in_hand,
            dropped=self._dropped,
            disagreements=monitor.disagreements,
            disagreement=monitor.rate,
            interval=monitor.interval,
            bound=monitor.bound,
            alarm=monitor.alarm,
        )

    async def _main_scores(self, row: ImageRow) -> Scores:
        exits = self._manifest.exits
        if len(row.scores) == exits:
            return row.scores[-1]
        # One at a time, so that a request that arrives meanwhile waits for one image at most.
        scores = await self._rerun(row.pixels, leaving_at(exits - 1, exits))
        self._audited += 1
        return scores

    def _warn(self) -> None:
        monitor = self._monitor
        log.warning(
            "%s",
            f"Drift in {self._manifest.name}: disagreement with the main stream has passed the "
            f"certified {monitor.bound:.2%} ({monitor.disagreements} of {monitor.samples} sampled "
            "answers since the start). Calibrate on recent traffic, or serve with --main-only",
        )
