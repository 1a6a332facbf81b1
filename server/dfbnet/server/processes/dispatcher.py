"""The owner's side of one front end: its notices become rows, and finished rows its answers."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.thresholds import ThresholdsLike
from dfbnet.server.core.counters import RequestCounters
from dfbnet.server.core.deployment import LocalRoute
from dfbnet.server.core.host import ModelHost
from dfbnet.server.core.job import countdown
from dfbnet.server.core.registry import ModelRegistry
from dfbnet.server.processes.link import Batcher, Link
from dfbnet.server.processes.messages import RowOutcome
from dfbnet.server.processes.slots import Slots


@dataclass(slots=True)
class _Request:
    route: LocalRoute
    rows: list[ImageRow]
    slots: list[int]
    scores: Scores


class Dispatcher:
    """Its public methods but `close` are what a front end may call."""

    def __init__(
        self,
        host: ModelHost,
        editions: Mapping[int, ModelRegistry],
        gather_counts: Callable[[], Awaitable[None]],
    ) -> None:
        self.link = Link(self)
        self.slots = Slots(host.settings)
        self.is_ready = asyncio.Event()
        self._host = host
        self._editions = editions
        self._gather_counts = gather_counts
        self._arrays: dict[str, tuple[Pixels, Scores]] = {}
        self._running: dict[int, _Request] = {}
        self._finished = Batcher(self._answer)

    def ready(self) -> None:
        self.is_ready.set()

    def classify(
        self, number: int, model: tuple[int, str], thresholds: ThresholdsLike, slots: list[int]
    ) -> None:
        edition, name = model
        deployment = self._editions[edition].deployments[name]
        try:
            route = deployment.route(thresholds)
        except DfbnetError as error:
            self.link.tell("answered", number, (), [error] * len(slots))
            return
        if deployment.version not in self._arrays:
            self._arrays[deployment.version] = self.slots.arrays(deployment.manifest)
        pixels, scores = self._arrays[deployment.version]
        unfinished, finish = countdown(len(slots)), partial(self._finished.add, number)

        def reply(_: ImageRow) -> None:
            if not next(unfinished):
                finish()

        rows = [ImageRow(pixels[slot], route.thresholds, reply, route.on_answer) for slot in slots]
        self._running[number] = _Request(route, rows, slots, scores)
        route.submit(rows)

    def abandon(self, number: int) -> None:
        if request := self._running.get(number):
            for row in request.rows:
                row.unwanted = True

    async def ask_host(self, question: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        await self._gather_counts()
        return question(self._host, *arguments)

    def add_counts(self, counts: RequestCounters) -> None:
        self._host.requests.absorb(counts)

    def keep_sample(self, model: str, image: bytes | str) -> None:
        self._host.keep_sample(model, image)

    def close(self) -> None:
        for number in self._running:
            self.abandon(number)
        self._arrays.clear()
        self.slots.close()

    def _answer(self, numbers: list[int]) -> None:
        for number in numbers:
            request = self._running.pop(number)
            route, outcomes = request.route, list[RowOutcome]()
            model = route.chains.model
            for row, slot in zip(request.rows, request.slots, strict=True):
                if isinstance(row.result, DfbnetError):
                    outcomes.append(row.result)
                else:
                    request.scores[slot] = row.result
                    outcomes.append((model.exit_of(row), row.fused))
            if not request.rows[0].unwanted:
                route.note_answered(request.rows)
            self.link.tell("answered", number, model.as_reported(route.thresholds), outcomes)
