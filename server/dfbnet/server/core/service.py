"""The way of a request: room in the queue, the decoders, the model, and its answers."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError, ImageError
from dfbnet.engines.images.decoder_pool import DecodeBatch, Decoded, DecoderPool
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.thresholds import ThresholdsLike, parse_thresholds
from dfbnet.server.core.admission import Admission, Reservation
from dfbnet.server.core.inputs import Image, check_image_count, decode_image
from dfbnet.server.core.interface import ModelHost
from dfbnet.server.core.waiting import CallerLeft, Deadline, resolve_from_thread
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)

# By default. Each can hold a whole photo, and more would only wait for the GIL.
_MOST_DECODERS = 8


def default_decoders(processes: int = 1) -> int:
    return min(-(-usable_cores() // processes), _MOST_DECODERS)


@dataclass(slots=True)
class InferenceResult:
    manifest: Manifest
    version: str
    # One for each image, in order.
    answers: Sequence[Prediction | DfbnetError]
    # By stage, waiting included.
    seconds: dict[str, float]


class InferenceService:
    """All that a transport sees of the server. For the event loop only."""

    def __init__(self, host: ModelHost, settings: Settings) -> None:
        self.host = host
        self.settings = settings
        self.admission = Admission(settings, host.queue)
        # Set when the server begins to stop, for every transport to stop accepting.
        self.closing = asyncio.Event()
        self._decoders = DecoderPool(settings.decoders or default_decoders())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with closing(self._decoders):
            async with self.host.running():
                yield

    async def classify(
        self,
        images: Sequence[Image],
        reservation: Reservation,
        *,
        model: str | None = None,
        thresholds: ThresholdsLike = None,
        deadline: float | None = None,
        caller_left: CallerLeft | None = None,
    ) -> InferenceResult:
        """A fault of one image takes that image's place. A fault of the request is raised.

        The `reservation` comes from `admission.admit`, which a transport calls before it reads a
        body. `deadline` is in seconds from now, and by default the server's.
        """
        count, settings = len(images), self.settings
        check_image_count(count, settings)
        reservation.grow(images=count)
        with self.host.models as models:
            served = models.find(model)
            manifest = served.manifest
            own = None if thresholds is None else parse_thresholds(thresholds, manifest.thresholds)
            with (
                self.admission.working_on(count),
                Deadline(settings.deadline if deadline is None else deadline, caller_left),
            ):
                started = perf_counter()
                decoded = await self._decode(images, manifest)
                decoded_at = perf_counter()
                pixels = [item for item in decoded if not isinstance(item, ImageError)]
                answers = await served.infer(pixels, own)
        if len(pixels) < count:
            good = iter(answers)
            answers = [item if isinstance(item, ImageError) else next(good) for item in decoded]

        seconds = {
            "upload": started - reservation.since,
            "decode": decoded_at - started,
            "inference": perf_counter() - decoded_at,
        }
        self.host.requests.note_stages(manifest.name, seconds)
        if settings.sample_folder:
            self._sample(manifest.name, images, answers)
        return InferenceResult(manifest, served.version, answers, seconds)

    def note_request(self, route: str, status: int, seconds: float, **fields: str) -> None:
        """Counts a request of any kind as it ends. `fields` are for its line in the log."""
        self.host.requests.statuses[route, str(status)] += 1
        if self.settings.log_json:
            log.info("Request", extra={**fields, "status": status, "ms": round(seconds * 1000, 3)})

    async def _decode(self, images: Sequence[Image], manifest: Manifest) -> Decoded:
        if not images:
            return []
        done: asyncio.Future[Decoded | Exception] = asyncio.get_running_loop().create_future()
        decode = partial(decode_image, manifest, self.settings, self.admission.note_decoded)
        batch = DecodeBatch(images, decode, partial(resolve_from_thread, done))
        self._decoders.submit(batch)
        try:
            decoded = await done
        finally:
            batch.cancelled = True
        if isinstance(decoded, Exception):
            raise decoded.bare() if isinstance(decoded, DfbnetError) else decoded
        return decoded

    def _sample(self, model: str, images: Sequence[Image], answers: Sequence[object]) -> None:
        """Every image has the same chance: audits favour doubtful ones, and would skew a proof."""
        for image, answer in zip(images, answers, strict=True):
            is_drawn = random.random() < self.settings.sample_rate
            if is_drawn and isinstance(image, bytes | str) and isinstance(answer, Prediction):
                self.host.keep_sample(model, image)
