"""The way of an upload through a model, and the life of the models behind the routes."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from fastapi import Request
from starlette.background import BackgroundTask

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.server.audit.auditor import Auditor
from dfbnet.server.core.admission import Admission
from dfbnet.server.core.counters import TrafficCounters
from dfbnet.server.core.decoders import Decoders
from dfbnet.server.core.job import Job
from dfbnet.server.core.registry import ModelRegistry, load_models
from dfbnet.server.http.uploads import Image, Upload, decode_base64
from dfbnet.server.patience import while_wanted
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)

# By default. Each can hold a whole photo, and a container sees all the cores of its host.
_MOST_DECODERS = 8


@dataclass(slots=True)
class Answers:
    model: Model
    results: Sequence[Prediction | DfbnetError]
    seconds: dict[str, float]
    after_reply: BackgroundTask | None

    @property
    def headers(self) -> dict[str, str]:
        timings = [f"{stage};dur={time * 1000:.3f}" for stage, time in self.seconds.items()]
        return {"Server-Timing": ", ".join(timings)}


class Engine:
    def __init__(self, models: Sequence[Model], settings: Settings) -> None:
        self.settings = settings
        self.fleet = ModelRegistry(models, settings.audit_rate)
        self.admission = Admission(settings)
        self.tally = TrafficCounters()
        self._decoders = Decoders(settings.decoders or min(usable_cores(), _MOST_DECODERS))
        self._reloading = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.fleet.start()
        try:
            yield
        finally:
            async with self._reloading:
                await self.fleet.retire()
            self._decoders.stop()
            log.info("Stopped, after accepting %d requests", self.admission.accepted)

    async def reload(self) -> None:
        """The old fleet serves until the whole new one has passed its probes."""
        async with self._reloading:
            try:
                self.fleet.check_health()
                models = await asyncio.to_thread(load_models, self.settings)
            except Exception as error:  # Whatever it is, it must not stop the serving.
                log.error("The reload failed, so the old bundles stay: %s", str(error))
                result = "failed"
            else:
                old, self.fleet = self.fleet, ModelRegistry(models, self.settings.audit_rate)
                self.fleet.start()
                await old.retire()
                del old
                log.info("Reloaded %s", ", ".join(self.fleet.workers))
                result = "ok"
            # A back end's weights are freed with its last reference, which may be in a cycle.
            gc.collect()
            self.tally.reloads[result,] += 1

    async def classify(self, request: Request, upload: Upload) -> Answers:
        """A fault of one image takes that image's place. A fault of the request is raised."""
        count = len(upload.images)
        request.scope["dfbnet.place"].grow(images=count)
        with self.fleet as fleet:
            worker = fleet.worker(upload.model)
            model = worker.model
            thresholds = model.resolve(upload.thresholds)
            if failure := model.chain.failure:
                raise failure.bare()
            preprocessing = model.bundle.manifest.preprocessing
            decode = partial(_decode, preprocessing, self.settings.max_pixels)
            with self.admission.working_on(count), Job(count, thresholds) as job:
                job.decode(upload.images, decode, self._decoders, then=worker.submit)
                await while_wanted(job.done, request, self.settings.deadline)
        seconds = {
            "upload": job.started - upload.started,
            "decode": job.decoded - job.started,
            "inference": perf_counter() - job.decoded,
        }

        results = [_result(model, row) for row in job.rows]
        self.tally.note(model, results, seconds)
        auditor = fleet.auditors.get(model.bundle.manifest.name)
        audit = BackgroundTask(_offer, auditor, job.rows) if auditor else None
        return Answers(model, results, seconds, audit)


def service_of(request: Request) -> Engine:
    service: Engine = request.app.state.service
    return service


def _decode(preprocessing: Preprocessing, max_pixels: int, image: Image) -> Pixels:
    # Text must never reach `to_pixels`, which would take it for a path.
    source = decode_base64(image) if isinstance(image, str) else image
    return to_pixels(source, preprocessing, max_pixels)


def _result(model: Model, row: ImageRow) -> Prediction | ImageError | ScoreError:
    if isinstance(row.result, ImageError | ScoreError):
        return row.result.bare()
    return model.predict(row)


async def _offer(auditor: Auditor, rows: list[ImageRow]) -> None:
    auditor.offer(row for row in rows if not isinstance(row.result, DfbnetError))
