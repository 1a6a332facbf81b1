"""The way of a request: room in the queue, the decoders, the chain, and its answers."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.thresholds import ThresholdsLike
from dfbnet.server.core.admission import Admission, Reservation
from dfbnet.server.core.counters import TrafficCounters
from dfbnet.server.core.decoders import Decoders
from dfbnet.server.core.inputs import Image, check_image_count, decode_image
from dfbnet.server.core.job import CallerLeft, Job
from dfbnet.server.core.registry import ModelRegistry, load_models
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)

# By default. Each can hold a whole photo, and a container sees all the cores of its host.
_MOST_DECODERS = 8


@dataclass(slots=True)
class Answers:
    model: Model
    # One for each image, in order.
    results: Sequence[Prediction | DfbnetError]
    # By stage, waiting included.
    seconds: dict[str, float]


class Engine:
    """It takes over the models, and closes them when it stops. For the event loop only."""

    def __init__(self, models: Sequence[Model], settings: Settings) -> None:
        self.settings = settings
        self.registry = ModelRegistry(models, settings.audit_rate)
        self.admission = Admission(settings)
        self.counters = TrafficCounters()
        self._decoders = Decoders(settings.decoders or min(usable_cores(), _MOST_DECODERS))
        self._reloading = asyncio.Lock()

    async def classify(
        self,
        images: Sequence[Image],
        reservation: Reservation,
        *,
        model: str | None = None,
        thresholds: ThresholdsLike = None,
        deadline: float | None = None,
        caller_left: CallerLeft | None = None,
    ) -> Answers:
        """A fault of one image takes that image's place. A fault of the request is raised.

        The `reservation` comes from `admission.admit`, which a transport calls before it reads a
        body. `deadline` is in seconds from now, and by default the server's.
        """
        count = len(images)
        check_image_count(count, self.settings)
        reservation.grow(images=count)
        with self.registry as registry:
            worker = registry.worker(model)
            served, manifest = worker.model, worker.model.bundle.manifest
            resolved = served.resolve(thresholds)
            if failure := served.chain.failure:
                raise failure.bare()
            decode = partial(decode_image, manifest.preprocessing, self.settings.max_pixels)
            with self.admission.working_on(count), Job(count, resolved) as job:
                job.decode(images, decode, self._decoders, then=worker.submit)
                await job.wait(
                    self.settings.deadline if deadline is None else deadline, caller_left
                )
        seconds = {
            "upload": job.started - reservation.since,
            "decode": job.decoded - job.started,
            "inference": perf_counter() - job.decoded,
        }

        results = [_result(served, row) for row in job.rows]
        self.counters.note(served, results, seconds)
        if auditor := registry.auditors.get(manifest.name):
            auditor.offer(row for row in job.rows if not isinstance(row.result, DfbnetError))
        return Answers(served, results, seconds)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.registry.start()
        try:
            yield
        finally:
            async with self._reloading:
                await self.registry.retire()
            self._decoders.stop()
            log.info("Stopped, after accepting %d requests", self.admission.accepted)

    async def reload(self) -> None:
        """The old models serve until all the new ones have passed their probes."""
        async with self._reloading:
            try:
                self.registry.check_health()
                models = await asyncio.to_thread(load_models, self.settings)
            except Exception as error:  # Whatever it is, it must not stop the serving.
                log.error("The reload failed, so the old bundles stay: %s", str(error))
                result = "failed"
            else:
                old, self.registry = self.registry, ModelRegistry(models, self.settings.audit_rate)
                self.registry.start()
                await old.retire()
                del old
                log.info("Reloaded %s", ", ".join(self.registry.workers))
                result = "ok"
            # A back end's weights are freed with its last reference, which may be in a cycle.
            gc.collect()
            self.counters.reloads[result,] += 1


def _result(model: Model, row: ImageRow) -> Prediction | ImageError | ScoreError:
    if isinstance(row.result, ImageError | ScoreError):
        return row.result.bare()
    return model.predict(row)
