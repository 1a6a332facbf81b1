"""The models behind the routes, and the way of an upload through one."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter

from dfbnet.engines.backends.host import usable_cores
from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.images import Pixels, to_pixels
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.schema import Preprocessing
from dfbnet.server.errors import UnknownModelError
from dfbnet.server.uploads import Upload, decode_base64
from dfbnet.server.worker import Worker


@dataclass(frozen=True)
class Outcome:
    results: list[Prediction | DfbnetError]
    seconds: dict[str, float]


class Service:
    def __init__(self, models: Sequence[Model]) -> None:
        names = [model.bundle.manifest.name for model in models]
        if twice := [name for name in names if names.count(name) > 1]:
            raise DfbnetError(
                f"two bundles are named {twice[0]!r}; give one another with `export-engines --name`"
            )
        self._workers = {name: Worker(model) for name, model in zip(names, models, strict=True)}
        # Pillow releases the GIL while it decodes and resizes.
        self._decoders = ThreadPoolExecutor(usable_cores(), "dfbnet-decode")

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

        started = perf_counter()
        loop = asyncio.get_running_loop()
        decoded = await asyncio.gather(
            *(
                loop.run_in_executor(self._decoders, _decode, i, preprocessing)
                for i in upload.images
            )
        )
        submitted = perf_counter()
        pixels = [item for item in decoded if not isinstance(item, ImageError)]
        rows = iter(await worker.run(pixels, thresholds))
        seconds = {"decode": submitted - started, "inference": perf_counter() - submitted}

        results: list[Prediction | DfbnetError] = []
        for item in decoded:
            try:
                results.append(item if isinstance(item, ImageError) else model.predict(next(rows)))
            except ScoreError as error:
                results.append(error)
        return Outcome(results, seconds)

    def close(self) -> None:
        self._decoders.shutdown()
        for worker in self._workers.values():
            worker.stop()


def _decode(image: bytes | str, preprocessing: Preprocessing) -> Pixels | ImageError:
    try:
        # Text must never reach `to_pixels`, which would take it for a path.
        return to_pixels(decode_base64(image) if isinstance(image, str) else image, preprocessing)
    except ImageError as error:
        return error.bare()
