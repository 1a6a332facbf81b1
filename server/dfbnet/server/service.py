"""The models behind the routes, and the way of an upload through one."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import perf_counter

from dfbnet.engines.backends.host import usable_cores
from dfbnet.engines.chain import Row
from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.images import Pixels, to_pixels
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.schema import Preprocessing
from dfbnet.server.auditor import Auditor
from dfbnet.server.errors import UnknownModelError
from dfbnet.server.idle import Idleness
from dfbnet.server.uploads import Upload, decode_base64
from dfbnet.server.worker import Worker


@dataclass(frozen=True)
class Outcome:
    model: str
    results: list[Prediction | DfbnetError]
    answered: list[Row]
    seconds: dict[str, float]


class Service:
    def __init__(self, models: Sequence[Model], audit_rate: float = 0) -> None:
        names = [model.bundle.manifest.name for model in models]
        if twice := [name for name in names if names.count(name) > 1]:
            raise DfbnetError(
                f"two bundles are named {twice[0]!r}; give one another with `export-engines --name`"
            )
        self._workers = {name: Worker(model) for name, model in zip(names, models, strict=True)}
        # Pillow releases the GIL while it decodes and resizes.
        self._decoders = ThreadPoolExecutor(usable_cores(), "dfbnet-decode")
        self._idleness = Idleness()
        self.auditors = {
            name: Auditor(worker, audit_rate, self._idleness)
            for name, worker in self._workers.items()
            if audit_rate and not worker.model.main_only
        }
        # By model and exit.
        self.answers = Counter[tuple[str, str]]()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        audits = [asyncio.create_task(auditor.run()) for auditor in self.auditors.values()]
        try:
            yield
        finally:
            for audit in audits:
                audit.cancel()
            self._decoders.shutdown()
            for worker in self._workers.values():
                worker.stop()

    def worker(self, name: str | None) -> Worker:
        if name is None:
            return next(iter(self._workers.values()))
        if name not in self._workers:
            raise UnknownModelError(
                f"there is no model {name[:80]!r}; this server has {', '.join(self._workers)}"
            )
        return self._workers[name]

    def check_health(self) -> None:
        for worker in self._workers.values():
            if failure := worker.model.chain.failure:
                raise failure.bare()

    async def classify(self, upload: Upload) -> Outcome:
        """A fault of one image takes that image's place. A fault of the request is raised."""
        worker = self.worker(upload.options.model)
        model = worker.model
        thresholds = model.resolve(upload.options.thresholds)
        preprocessing = model.bundle.manifest.preprocessing

        with self._idleness:
            started = perf_counter()
            jobs = [self._decoders.submit(_decode, item, preprocessing) for item in upload.images]
            decoded = await asyncio.gather(*map(asyncio.wrap_future, jobs))
            submitted = perf_counter()
            pixels = [item for item in decoded if not isinstance(item, ImageError)]
            rows = iter(await worker.run(pixels, thresholds))
        seconds = {"decode": submitted - started, "inference": perf_counter() - submitted}

        outcome = Outcome(model.bundle.manifest.name, [], [], seconds)
        for item in decoded:
            row = Row.failed(item) if isinstance(item, ImageError) else next(rows)
            try:
                prediction = model.predict(row)
            except (ImageError, ScoreError) as error:
                outcome.results.append(error.bare())
                continue
            outcome.results.append(prediction)
            outcome.answered.append(row)
            self.answers[outcome.model, "fused" if prediction.fused else str(prediction.exit)] += 1
        return outcome

    async def after_reply(self, outcome: Outcome) -> None:
        if auditor := self.auditors.get(outcome.model):
            auditor.offer(outcome.answered)


def _decode(image: bytes | str, preprocessing: Preprocessing) -> Pixels | ImageError:
    try:
        # Text must never reach `to_pixels`, which would take it for a path.
        return to_pixels(decode_base64(image) if isinstance(image, str) else image, preprocessing)
    except ImageError as error:
        return error.bare()
