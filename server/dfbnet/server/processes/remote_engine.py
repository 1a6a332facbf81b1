"""A front end's engine. It admits and decodes as any does, and the owner runs its rows."""

from collections.abc import Callable, Sequence
from itertools import count
from mmap import mmap
from typing import Any, cast

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import BackendError, DfbnetError
from dfbnet.engines.prediction import Prediction, prediction_from
from dfbnet.engines.runtime.chain import AnswerHook, ImageRow
from dfbnet.engines.runtime.thresholds import Thresholds, ThresholdsLike, resolve_thresholds
from dfbnet.server.core.catalogue import Catalogue
from dfbnet.server.core.counters import RequestCounters
from dfbnet.server.core.engine import Engine, Reply
from dfbnet.server.core.errors import OverloadedError
from dfbnet.server.core.ledger import Ledger
from dfbnet.server.processes.link import Batcher, Link
from dfbnet.server.processes.messages import Briefing, Edition, RowOutcome
from dfbnet.server.processes.slots import Slots


class RemoteEngine(Engine):
    def __init__(self, briefing: Briefing, stop: Callable[[], None]) -> None:
        ledger = Ledger(mmap(briefing.ledger, 0), briefing.ledger_row)
        super().__init__(briefing.settings, ledger, RequestCounters())
        self.link = Link(self)
        self.stop = stop
        self.slots = Slots(briefing.settings, briefing.slots)
        self.decoded = Batcher[RemoteRoute](self._send)
        # A stack, so that the same few pages are used again and again.
        self._free_slots = list(reversed(range(self.slots.count)))
        self._numbers = count()
        self._sent: dict[int, RemoteRoute] = {}
        self._catalogue = self._catalogue_of(briefing.edition)

    @property
    def catalogue(self) -> "Catalogue[RemoteModel]":
        return self._catalogue

    async def ask_host(self, question: Callable[..., Reply], *arguments: Any) -> Reply:
        return cast(Reply, await self.link.ask("ask_host", question, arguments))

    def keep_sample(self, model: str, image: bytes | str) -> None:
        self.link.tell("keep_sample", model, image)

    def fail_requests(self) -> None:
        """The owner is gone."""
        for number, route in list(self._sent.items()):
            self.answered(number, (), [_no_owner()] * len(route.rows))

    # The owner calls these three, and `stop`.

    def answered(self, number: int, thresholds: Thresholds, outcomes: list[RowOutcome]) -> None:
        route = self._sent.pop(number)
        route.finish(thresholds, outcomes)
        self._free_slots += route.slots

    async def switch_to(self, edition: Edition) -> None:
        old, self._catalogue = self._catalogue, self._catalogue_of(edition)
        await old.wait_until_unused()

    async def hand_in_counts(self) -> None:
        self.link.tell("add_counts", self.counters)
        self.counters = RequestCounters()

    def _catalogue_of(self, edition: Edition) -> "Catalogue[RemoteModel]":
        return Catalogue({m.name: RemoteModel(self, edition.number, m) for m in edition.manifests})

    def _send(self, routes: "list[RemoteRoute]") -> None:
        free = self._free_slots
        for route in routes:
            rows, model = route.rows, route.model
            if route.is_closed:
                continue
            if self.link.closed.is_set():
                route.fail(_no_owner())
            elif len(rows) > len(free):
                # Rows that were given up keep their slots until the owner lets go of them.
                route.fail(OverloadedError("the queue is full; try again shortly"))
            else:
                route.number, route.slots = next(self._numbers), [free.pop() for _ in rows]
                for row, slot in zip(rows, route.slots, strict=True):
                    model.pixels[slot] = row.pixels
                self._sent[route.number] = route
                self.link.tell("classify", route.number, model.key, route.asked, route.slots)


class RemoteModel:
    def __init__(self, engine: RemoteEngine, edition: int, manifest: Manifest) -> None:
        self.engine = engine
        self.key = (edition, manifest.name)
        self.manifest = manifest
        self.version = manifest.version
        self.pixels, self.scores = engine.slots.arrays(manifest)

    def route(self, thresholds: ThresholdsLike) -> "RemoteRoute":
        # Only to refuse bad ones before any work. The owner knows the live defaults.
        resolve_thresholds(thresholds, self.manifest.thresholds)
        return RemoteRoute(self, thresholds)


class RemoteRoute:
    thresholds: Thresholds = ()
    on_answer: AnswerHook | None = None

    def __init__(self, model: RemoteModel, asked: ThresholdsLike) -> None:
        self.model = model
        self.asked = asked
        self.rows: Sequence[ImageRow] = ()
        self.slots: list[int] = []
        # While the owner has the rows.
        self.number: int | None = None
        self.is_closed = False
        self._exits: dict[ImageRow, int] = {}

    def submit(self, rows: Sequence[ImageRow]) -> None:
        if rows:
            self.rows = rows
            self.model.engine.decoded.add(self)

    def finish(self, thresholds: Thresholds, outcomes: list[RowOutcome]) -> None:
        self.number, self.thresholds = None, thresholds
        for row, slot, outcome in zip(self.rows, self.slots, outcomes, strict=True):
            if isinstance(outcome, DfbnetError):
                row.finish(outcome)
            else:
                self._exits[row], row.fused = outcome
                row.finish(self.model.scores[slot].copy())

    def fail(self, error: DfbnetError) -> None:
        for row in self.rows:
            row.finish(error)

    def predict(self, row: ImageRow) -> Prediction:
        manifest = self.model.manifest
        return prediction_from(manifest, row.answer(), self._exits[row], row.fused, self.thresholds)

    def note_answered(self, rows: Sequence[ImageRow]) -> None:
        """The owner has counted them."""

    def close(self) -> None:
        self.is_closed = True
        if self.number is not None:
            self.model.engine.link.tell("abandon", self.number)


def _no_owner() -> BackendError:
    return BackendError("the process that runs the models has ended")
