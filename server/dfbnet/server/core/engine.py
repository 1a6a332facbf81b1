"""The way of a request: room in the queue, the decoders, the chain, and its answers."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.thresholds import ThresholdsLike
from dfbnet.server.core.admission import Admission, Reservation
from dfbnet.server.core.catalogue import Catalogue, Route, ServedModel
from dfbnet.server.core.counters import RequestCounters
from dfbnet.server.core.decoders import Decoders
from dfbnet.server.core.host import ModelHost
from dfbnet.server.core.inputs import Image, check_image_count, decode_image
from dfbnet.server.core.job import CallerLeft, Job
from dfbnet.server.core.ledger import Ledger
from dfbnet.server.settings import Settings

Reply = TypeVar("Reply")


@dataclass(slots=True)
class Answers:
    manifest: Manifest
    version: str
    # One for each image, in order.
    results: Sequence[Prediction | DfbnetError]
    # By stage, waiting included.
    seconds: dict[str, float]


class Engine(ABC):
    """All that a transport sees of the server. For the event loop only."""

    def __init__(self, settings: Settings, ledger: Ledger, counters: RequestCounters) -> None:
        self.settings = settings
        self.admission = Admission(settings, ledger)
        self.counters = counters
        # Set when the server begins to stop, for every transport to stop accepting.
        self.closing = asyncio.Event()
        self._decoders = Decoders(settings.decoders)

    @property
    @abstractmethod
    def catalogue(self) -> Catalogue[ServedModel]: ...

    @abstractmethod
    async def ask_host(self, question: Callable[..., Reply], *arguments: Any) -> Reply:
        """`question(host, *arguments)`, in the process that has the models."""

    @abstractmethod
    def keep_sample(self, model: str, image: bytes | str) -> None: ...

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._decoders.stop()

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
        count, settings = len(images), self.settings
        check_image_count(count, settings)
        reservation.grow(images=count)
        with self.catalogue as catalogue:
            served = catalogue.find(model)
            manifest, route = served.manifest, served.route(thresholds)
            decode = partial(decode_image, manifest, settings, self.admission.note_decoded)
            with (
                self.admission.working_on(count),
                closing(route),
                Job(count, route.thresholds, route.on_answer) as job,
            ):
                job.decode(images, decode, self._decoders, then=route.submit)
                await job.wait(settings.deadline if deadline is None else deadline, caller_left)
        seconds = {
            "upload": job.started - reservation.since,
            "decode": job.decoded - job.started,
            "inference": perf_counter() - job.decoded,
        }

        results = [_result(route, row) for row in job.rows]
        route.note_answered(job.rows)
        self.counters.note_stages(manifest.name, seconds)
        if settings.sample_folder:
            self._sample(manifest.name, images, results)
        return Answers(manifest, served.version, results, seconds)

    def _sample(self, model: str, images: Sequence[Image], results: Sequence[object]) -> None:
        """Every image has the same chance: audits favour doubtful ones, and would skew a proof."""
        for image, result in zip(images, results, strict=True):
            is_drawn = random.random() < self.settings.sample_rate
            if is_drawn and isinstance(image, bytes | str) and isinstance(result, Prediction):
                self.keep_sample(model, image)


class LocalEngine(Engine):
    """In the same process as the models."""

    def __init__(self, host: ModelHost, reload_on_sighup: bool = False) -> None:
        super().__init__(host.settings, host.ledger, host.requests)
        self.host = host
        self._reload_on_sighup = reload_on_sighup

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with super().running(), self.host.running(self._reload_on_sighup):
            yield

    @property
    def catalogue(self) -> Catalogue[ServedModel]:
        return self.host.registry

    async def ask_host(self, question: Callable[..., Reply], *arguments: Any) -> Reply:
        return question(self.host, *arguments)

    def keep_sample(self, model: str, image: bytes | str) -> None:
        self.host.keep_sample(model, image)


def _result(route: Route, row: ImageRow) -> Prediction | ImageError | ScoreError:
    if isinstance(row.result, ImageError | ScoreError):
        return row.result.bare()
    return route.predict(row)
