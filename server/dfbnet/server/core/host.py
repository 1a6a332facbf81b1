"""Keeps a server's models and its counts, from its start, through every reload, to its stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from urllib.parse import quote

from dfbnet.engines.bundle.manifest import Manifest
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
        self,
        models: Sequence[Model],
        settings: Settings,
        ledger: Ledger | None = None,
        check: Callable[[Sequence[Manifest]], None] = lambda _: None,
    ) -> None:
        """`check` raises for models that must not go live, at the start and at each reload."""
        self.settings = settings
        self._check = check
        self.ledger = ledger or Ledger()
        self.requests = RequestCounters()
        self.answers = AnswerCounters()
        self.reloads = {"ok": 0, "failed": 0}
        self._samples: dict[str, SampleFolder] = {}
        self.registry = self._registry_of(models)
        # Awaited when the registry is new, before the old one is retired.
        self.on_reload: list[Callable[[], Awaitable[None]]] = []
        self._reloading = asyncio.Lock()

    def check_health(self) -> None:
        for deployment in self.registry.deployments.values():
            deployment.check_health()

    def keep_sample(self, model: str, image: bytes | str) -> None:
        self._samples[model].offer(partial(as_file, image))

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
        return self._registry_of(load_models(self.settings), self.registry)

    def _registry_of(
        self, models: Sequence[Model], replaced: ModelRegistry | None = None
    ) -> ModelRegistry:
        with ExitStack() as on_failure:
            for model in models:
                on_failure.callback(model.chain.close)
            manifests = [model.bundle.manifest for model in models]
            self._check(manifests)
            self._open_sample_folders(manifests)
            registry = ModelRegistry(models, self.settings, self.answers, replaced)
            on_failure.pop_all()
        return registry

    def _open_sample_folders(self, manifests: Sequence[Manifest]) -> None:
        if folder := self.settings.sample_folder:
            each = self.settings.sample_mib * MIB / len(manifests)
            for name in {manifest.name for manifest in manifests} - set(self._samples):
                self._samples[name] = SampleFolder(folder / f"for-{quote(name, safe='')}", each)
