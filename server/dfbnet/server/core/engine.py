"""The way of a request: room in the queue, the decoders, the chain, and its answers."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from urllib.parse import quote

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.thresholds import ThresholdsLike
from dfbnet.server.audit.sample_folder import SampleFolder
from dfbnet.server.core.admission import Admission, Reservation
from dfbnet.server.core.counters import TrafficCounters
from dfbnet.server.core.decoders import Decoders
from dfbnet.server.core.inputs import Image, as_file, check_image_count, decode_image
from dfbnet.server.core.job import CallerLeft, Job
from dfbnet.server.core.registry import ModelRegistry, load_models
from dfbnet.server.settings import MIB, Settings

log = logging.getLogger(__name__)

# By default. Each can hold a whole photo, and a container sees all the cores of its host.
_MOST_DECODERS = 8


@dataclass(slots=True)
class Answers:
    model: Model
    version: str
    # One for each image, in order.
    results: Sequence[Prediction | DfbnetError]
    # By stage, waiting included.
    seconds: dict[str, float]


class Engine:
    """It takes over the models, and closes them when it stops. For the event loop only."""

    def __init__(self, models: Sequence[Model], settings: Settings) -> None:
        self.settings = settings
        self.registry = ModelRegistry(models, settings)
        self.admission = Admission(settings)
        self.counters = TrafficCounters()
        self._decoders = Decoders(settings.decoders or min(usable_cores(), _MOST_DECODERS))
        self._reloading = asyncio.Lock()
        self._samples = _sample_folders(self.registry, settings)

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
            deployment = registry.find(model)
            worker, resolved, on_answer = deployment.route(thresholds)
            served, manifest = worker.model, worker.model.bundle.manifest
            if failure := served.chain.failure:
                raise failure.bare()
            decode = partial(
                decode_image,
                manifest.preprocessing,
                self.settings.max_pixels,
                self.admission.note_decoded,
            )
            with self.admission.working_on(count), Job(count, resolved, on_answer) as job:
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
        self.counters.note(served, deployment.version, job.rows, seconds)
        if not (deployment.steering or served.main_only):
            deployment.savings.note(count)
        if samples := self._samples.get(manifest.name):
            for image, result in zip(images, results, strict=True):
                if isinstance(image, bytes | str) and isinstance(result, Prediction):
                    samples.offer(partial(as_file, image))
        return Answers(served, deployment.version, results, seconds)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            async with self._reloading:
                await self.registry.retire()
            self._decoders.stop()
            for samples in self._samples.values():
                samples.close()
            log.info("Stopped, after accepting %d requests", self.admission.accepted)

    async def reload(self) -> None:
        """The old models serve until all the new ones have passed their probes."""
        async with self._reloading:
            try:
                self.registry.check_health()
                loaded = await asyncio.to_thread(self._load)
            except Exception as error:  # Whatever it is, it must not stop the serving.
                log.error("The reload failed, so the old bundles stay: %s", str(error))
                result = "failed"
            else:
                old, self.registry = self.registry, loaded
                await old.retire()
                del old
                for name, deployment in loaded.deployments.items():
                    log.info("Reloaded %s, at version %s", name, deployment.version)
                result = "ok"
            # A back end's weights are freed with its last reference, which may be in a cycle.
            gc.collect()
            self.counters.reloads[result,] += 1

    def _load(self) -> ModelRegistry:
        return ModelRegistry(load_models(self.settings), self.settings, replaced=self.registry)


def _sample_folders(registry: ModelRegistry, settings: Settings) -> dict[str, SampleFolder]:
    if (folder := settings.sample_folder) is None:
        return {}
    each = settings.sample_mib * MIB / len(registry.deployments)
    return {
        name: SampleFolder(folder / f"for-{quote(name, safe='')}", settings.sample_rate, each)
        for name in registry.deployments
    }


def _result(model: Model, row: ImageRow) -> Prediction | ImageError | ScoreError:
    if isinstance(row.result, ImageError | ScoreError):
        return row.result.bare()
    return model.predict(row)
