"""The interface to models. `LocalHost` runs models in this process, and `RemoteHost` in another."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Generic, Protocol, Self, TypeVar

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.thresholds import PartialThresholds, Thresholds
from dfbnet.server.core.counters import ModelUsage, RequestCounters
from dfbnet.server.core.errors import UnknownModelError
from dfbnet.server.core.history import History
from dfbnet.server.core.model_info import ModelInfo
from dfbnet.server.core.queue_usage import QueueUsage


class ServedModel(Protocol):
    manifest: Manifest
    version: str
    # Whether `infer` takes a `Jpeg`.
    decodes_on_gpu: bool

    @property
    def thresholds(self) -> Thresholds:
        """The defaults, as far as this process knows them. Only for the wording of an error."""

    @property
    def sample_chance(self) -> float:
        """The probability of keeping an image for the sample, as far as this process knows it."""

    async def infer(
        self, images: Sequence[Prepared], thresholds: PartialThresholds | None, trial: bool = False
    ) -> list[Prediction | DfbnetError]:
        """A result for each image, in order. With no thresholds, the model's live ones apply.

        An image's own error takes its place, and any other error is raised. Once the call is
        cancelled, the images get no more work. A `trial` is left out of the counts.
        """


Served = TypeVar("Served", bound=ServedModel, covariant=True)


class ModelSet(Generic[Served]):
    """The models between two reloads. A request enters one, which keeps it from being retired."""

    def __init__(self, models: Iterable[Served], generation: int) -> None:
        self.by_name = {model.manifest.name: model for model in models}
        self.generation = generation
        self._requests = 0
        self._unused = asyncio.Event()

    @property
    def manifests(self) -> list[Manifest]:
        return [model.manifest for model in self.by_name.values()]

    def find(self, name: str | None) -> Served:
        if name is None:
            return next(iter(self.by_name.values()))
        if name not in self.by_name:
            raise UnknownModelError(
                f"there is no model {name[:80]!r}; this server has {', '.join(self.by_name)}"
            )
        return self.by_name[name]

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


class ModelHost(Protocol):
    """Holds the models, and the whole server's statistics. For the event loop only."""

    queue: QueueUsage
    requests: RequestCounters

    @property
    def models(self) -> ModelSet[ServedModel]: ...

    def running(self) -> AbstractAsyncContextManager[None]:
        """Must enclose all other calls."""

    async def check_health(self) -> None:
        """Raises if a model can answer no more."""

    async def describe(self, model: str) -> ModelInfo: ...

    async def history(self, model: str) -> History: ...

    async def usage(self, model: str) -> ModelUsage: ...

    async def metrics(self) -> bytes:
        """In Prometheus's text format."""

    def keep_sample(self, model: str, image: bytes | str, scores: bytes) -> None:
        """`scores` are the full model's, packed, or empty."""
