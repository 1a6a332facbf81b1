"""A request's path: admission, decoding, inference and its answers."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError, ImageError, ThresholdError
from dfbnet.engines.images.gpu_share import GpuShare
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.learning.traffic_folder import pack_scores
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.thresholds import PartialThresholds, ThresholdsLike, parse_thresholds
from dfbnet.server.core.admission import Admission, Reservation
from dfbnet.server.core.deadline import CallerLeft, within_deadline
from dfbnet.server.core.decoding import Decoding
from dfbnet.server.core.inputs import Image, check_image_count, prepare_image
from dfbnet.server.core.interface import ModelHost, ServedModel
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)


@dataclass(slots=True)
class InferenceResult:
    manifest: Manifest
    version: str
    # One for each image, in order.
    answers: Sequence[Prediction | DfbnetError]
    # By stage, waiting included.
    seconds: dict[str, float]

    @property
    def outside_bound(self) -> bool:
        return any(isinstance(item, Prediction) and item.outside_bound for item in self.answers)


class InferenceService:
    """All that a transport sees of the server. For the event loop only."""

    def __init__(self, host: ModelHost, settings: Settings, workers: int = 1) -> None:
        """`workers` is how many processes like this one share the GPUs."""
        self.host = host
        self.settings = settings
        self.admission = Admission(settings, host.queue)
        # Set when the server begins to stop, for every transport to stop accepting.
        self.closing = asyncio.Event()
        self.decoding = Decoding(
            settings.decoders, GpuShare(settings.decode_on, len(settings.devices) / workers)
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with closing(self.decoding):
            async with self.host.running():
                yield

    async def classify(
        self,
        images: Sequence[Image],
        reservation: Reservation,
        *,
        model: str | None = None,
        thresholds: ThresholdsLike = None,
        trial: bool = False,
        caller_left: CallerLeft | None = None,
    ) -> InferenceResult:
        """An image's own error takes that image's place. An error of the request is raised.

        `reservation` comes from `admission.admit`, which a transport calls before it reads a body.
        """
        check_image_count(len(images), self.settings)
        reservation.grow(images=len(images))
        with self.host.models as models:
            served = models.find(model)
            own = None if thresholds is None else parse_thresholds(thresholds, served.thresholds)
            if trial and (own is None or None in own):
                raise ThresholdError("a trial is outside the bound, so give all its thresholds")
            with self.admission.working_on(len(images)):
                work = self._decode_and_infer(served, images, own, trial, reservation.since)
                return await within_deadline(work, self.settings.deadline, caller_left)

    async def is_healthy(self) -> bool:
        try:
            await self.host.check_health()
        except DfbnetError:
            return False
        return True

    def note_request(self, route: str, status: int, seconds: float, fields: dict[str, str]) -> None:
        """Counts a request of any kind as it ends. `fields` are for its line in the log."""
        self.host.requests.statuses[route, str(status)] += 1
        if self.settings.log_json:
            log.info("Request", extra={**fields, "status": status, "ms": round(seconds * 1000, 3)})

    async def _decode_and_infer(
        self,
        served: ServedModel,
        images: Sequence[Image],
        own: PartialThresholds | None,
        trial: bool,
        admitted_at: float,
    ) -> InferenceResult:
        manifest, count = served.manifest, len(images)
        prepare = partial(prepare_image, manifest, self.settings, self.admission.note_decoded)
        with self.decoding.sharing(images) if served.decodes_on_gpu else nullcontext(count) as kept:
            started = perf_counter()
            decoded = await self.decoding.decode(images, prepare, kept)
            decoded_at = perf_counter()
            pixels = [item for item in decoded if not isinstance(item, ImageError)]
            # Before inference, so that neither an exit nor a deadline biases the sample.
            drawn = {} if trial else _draw(served.sample_chance, images, decoded)
            answers = []
            try:
                answers = await served.infer(pixels, own, trial)
            finally:
                for index, image in drawn.items():
                    # The learner assumes that stored scores come from the CPU's pixels.
                    is_exact = answers and not isinstance(pixels[index], Jpeg)
                    self._keep(manifest, image, answers[index] if is_exact else None)
        if len(pixels) < count:
            good = iter(answers)
            answers = [item if isinstance(item, ImageError) else next(good) for item in decoded]

        seconds = {
            "upload": started - admitted_at,
            "decode": decoded_at - started,
            "inference": perf_counter() - decoded_at,
        }
        self.host.requests.note_stages(manifest.name, seconds)
        return InferenceResult(manifest, served.version, answers, seconds)

    def _keep(self, manifest: Manifest, image: bytes | str, answer: object) -> None:
        scores, settings = b"", self.settings
        if (
            settings.learn
            and isinstance(answer, Prediction)
            and answer.exit == manifest.exits
            and not answer.fused
        ):
            resizing = manifest.served_resizing(settings.exact_resize)
            scores = pack_scores(answer.scores, manifest, resizing)
        self.host.keep_sample(manifest.name, image, scores)


def _draw(
    chance: float, images: Sequence[Image], decoded: Sequence[object]
) -> dict[int, bytes | str]:
    """The files to keep, by their index among the images that could be decoded."""
    if not chance:
        return {}
    good = (
        file for file, item in zip(images, decoded, strict=True) if not isinstance(item, ImageError)
    )
    return {
        index: file
        for index, file in enumerate(good)
        if isinstance(file, bytes | str) and random.random() < chance
    }
