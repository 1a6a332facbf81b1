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
from dfbnet.engines.errors import DfbnetError, ImageError
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.thresholds import ThresholdsLike, parse_thresholds
from dfbnet.server.core.admission import Admission, Reservation
from dfbnet.server.core.decoding import Decoding
from dfbnet.server.core.inputs import Image, check_image_count, decode_image
from dfbnet.server.core.interface import ModelHost
from dfbnet.server.core.waiting import CallerLeft, Deadline, Watchdog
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


class InferenceService:
    """All that a transport sees of the server. For the event loop only."""

    def __init__(self, host: ModelHost, settings: Settings) -> None:
        self.host = host
        self.settings = settings
        self.admission = Admission(settings, host.queue)
        # Set when the server begins to stop, for every transport to stop accepting.
        self.closing = asyncio.Event()
        self._decoding = Decoding(settings.decoders)
        self._watchdog = Watchdog()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with closing(self._decoding):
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
        count, settings, admission = len(images), self.settings, self.admission
        check_image_count(count, settings)
        reservation.grow(images=count)
        with self.host.models as models:
            served = models.find(model)
            manifest = served.manifest
            own = None if thresholds is None else parse_thresholds(thresholds, served.thresholds)
            decode = partial(decode_image, manifest, settings, admission.note_decoded)
            seconds_left = settings.deadline if deadline is None else deadline
            with admission.working_on(count), Deadline(self._watchdog, seconds_left, caller_left):
                started = perf_counter()
                decoded = await self._decoding.decode(images, decode)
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

    def note_request(self, route: str, status: int, seconds: float, fields: dict[str, str]) -> None:
        """Counts a request of any kind as it ends. `fields` are for its line in the log."""
        self.host.requests.statuses[route, str(status)] += 1
        if self.settings.log_json:
            log.info("Request", extra={**fields, "status": status, "ms": round(seconds * 1000, 3)})

    def _sample(self, model: str, images: Sequence[Image], answers: Sequence[object]) -> None:
        """Every image has the same chance: audits favour doubtful ones, and would skew a proof."""
        for image, answer in zip(images, answers, strict=True):
            is_drawn = random.random() < self.settings.sample_rate
            if is_drawn and isinstance(image, bytes | str) and isinstance(answer, Prediction):
                self.host.keep_sample(model, image)
