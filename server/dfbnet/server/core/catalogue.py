"""The models that a request can name, whether they run in this process or in another."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Generic, Protocol, Self, TypeVar

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.chain import AnswerHook, ImageRow
from dfbnet.engines.runtime.thresholds import Thresholds, ThresholdsLike
from dfbnet.server.core.errors import UnknownModelError


class Route(Protocol):
    """The way of one request's rows to a chain and back."""

    thresholds: Thresholds
    on_answer: AnswerHook | None

    def submit(self, rows: Sequence[ImageRow]) -> None:
        """From any thread."""

    def predict(self, row: ImageRow) -> Prediction: ...

    def note_answered(self, rows: Sequence[ImageRow]) -> None: ...

    def close(self) -> None:
        """No one waits for the rows any more."""


class ServedModel(Protocol):
    manifest: Manifest
    version: str

    def route(self, thresholds: ThresholdsLike) -> Route: ...


Served = TypeVar("Served", bound=ServedModel, covariant=True)


class Catalogue(Generic[Served]):
    """Entered by each request that it works on, which keeps it from being retired."""

    def __init__(self, deployments: Mapping[str, Served]) -> None:
        self.deployments = deployments
        self._requests = 0
        self._unused = asyncio.Event()

    def find(self, name: str | None) -> Served:
        if name is None:
            return next(iter(self.deployments.values()))
        if name not in self.deployments:
            raise UnknownModelError(
                f"there is no model {name[:80]!r}; this server has {', '.join(self.deployments)}"
            )
        return self.deployments[name]

    async def wait_until_unused(self) -> None:
        while self._requests:
            self._unused.clear()
            await self._unused.wait()

    def __enter__(self) -> Self:
        self._requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._requests -= 1
        if not self._requests:
            self._unused.set()
