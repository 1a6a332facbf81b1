"""Keeps a server's models and its counts, from its start, through every reload, to its stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import quote

from dfbnet.engines.model import Model
from dfbnet.server.audit.sample_folder import SampleFolder
from dfbnet.server.core.counters import AnswerCounters, RequestCounters
from dfbnet.server.core.inputs import as_file
from dfbnet.server.core.ledger import Ledger
from dfbnet.server.core.registry import ModelRegistry, load_models
from dfbnet.server.settings import MIB, Settings

log = logging.getLogger(__name__)


class ModelHost:
    """It takes over the models, and closes them when it stops. For the event loop only."""

    def __init__(
        self, models: Sequence[Model], settings: Settings, ledger: Ledger | None = None
    ) -> None:
        self.settings = settings
        self.ledger = ledger or Ledger()
        self.requests = RequestCounters()
        self.answers = AnswerCounters()
        self.reloads = {"ok": 0, "failed": 0}
        self.registry = ModelRegistry(models, settings, self.answers)
        # Awaited when the registry is new, before the old one is retired.
        self.on_reload: list[Callable[[], Awaitable[None]]] = []
        self._reloading = asyncio.Lock()
        self._samples = _sample_folders(self.registry, settings)

    def check_health(self) -> None:
        for deployment in self.registry.deployments.values():
            deployment.check_health()

    def keep_sample(self, model: str, image: bytes | str) -> None:
        if samples := self._samples.get(model):
            samples.offer(partial(as_file, image))

    @asynccontextmanager
    async def running(self, reload_on_sighup: bool = False) -> AsyncIterator[None]:
        loop, reloads = asyncio.get_running_loop(), set[asyncio.Task[None]]()

        def start_reload() -> None:
            reloads.add(task := loop.create_task(self.reload()))
            task.add_done_callback(reloads.discard)

        if listens := reload_on_sighup and hasattr(signal, "SIGHUP"):
            loop.add_signal_handler(signal.SIGHUP, start_reload)
        try:
            yield
        finally:
            if listens:
                loop.add_signal_handler(signal.SIGHUP, lambda: None)
            await asyncio.gather(*reloads)
            async with self._reloading:
                await self.registry.retire()
            for samples in self._samples.values():
                samples.close()
            log.info("Stopped, after accepting %d requests", self.ledger.accepted)

    async def reload(self) -> None:
        """The old models serve until all the new ones have passed their probes."""
        async with self._reloading:
            try:
                self.check_health()
                loaded = await asyncio.to_thread(self._load)
            except Exception as error:  # Whatever it is, it must not stop the serving.
                log.error("The reload failed, so the old bundles stay: %s", str(error))
                result = "failed"
            else:
                old, self.registry = self.registry, loaded
                for notify in self.on_reload:
                    await notify()
                await old.retire()
                del old
                for name, deployment in loaded.deployments.items():
                    log.info("Reloaded %s, at version %s", name, deployment.version)
                result = "ok"
            # A back end's weights are freed with its last reference, which may be in a cycle.
            gc.collect()
            self.reloads[result] += 1

    def _load(self) -> ModelRegistry:
        return ModelRegistry(load_models(self.settings), self.settings, self.answers, self.registry)


def _sample_folders(registry: ModelRegistry, settings: Settings) -> dict[str, SampleFolder]:
    if (folder := settings.sample_folder) is None:
        return {}
    each = settings.sample_mib * MIB / len(registry.deployments)
    return {
        name: SampleFolder(folder / f"for-{quote(name, safe='')}", each)
        for name in registry.deployments
    }
