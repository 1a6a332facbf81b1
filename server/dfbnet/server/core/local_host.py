"""The models in this process, and the server's counts, through every reload."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from urllib.parse import quote

from prometheus_client import generate_latest

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.model import Model
from dfbnet.server.core.counters import AnswerCounters, Durations, ModelUsage, RequestCounters
from dfbnet.server.core.deployment import Deployment
from dfbnet.server.core.inputs import as_file
from dfbnet.server.core.interface import ModelSet
from dfbnet.server.core.loading import deploy, load_models, retire
from dfbnet.server.core.metrics import ServerMetrics
from dfbnet.server.core.model_info import ModelInfo
from dfbnet.server.core.queue_usage import QueueUsage
from dfbnet.server.core.sample_folder import SampleFolder
from dfbnet.server.settings import MIB, Settings

log = logging.getLogger(__name__)


class LocalHost:
    """It takes over the models, and closes them when it stops. For the event loop only."""

    def __init__(
        self,
        models: Sequence[Model],
        settings: Settings,
        queue: QueueUsage | None = None,
        check: Callable[[Sequence[Manifest]], None] = lambda _: None,
        reload_on_sighup: bool = False,
    ) -> None:
        """`check` raises for models that must not go live, at the start and at each reload."""
        self.settings = settings
        self._check = check
        self._reload_on_sighup = reload_on_sighup and hasattr(signal, "SIGHUP")
        self.queue = queue or QueueUsage()
        self.requests = RequestCounters()
        self.answers = AnswerCounters()
        self.reloads = {"ok": 0, "failed": 0}
        self._samples: dict[str, SampleFolder] = {}
        self.models = self._deploy(models)
        # Awaited when the models are new, before the old ones are retired.
        self.on_reload: list[Callable[[], Awaitable[None]]] = []
        self._reloading = asyncio.Lock()

    async def check_health(self) -> None:
        for deployment in self.models.by_name.values():
            deployment.check_health()

    async def describe(self, model: str) -> ModelInfo:
        return self.models.find(model).describe(list(self.models.by_name))

    async def usage(self, model: str) -> ModelUsage:
        workspaces, stages = self.models.find(model).workspaces, self.requests.stages
        return ModelUsage(
            sum(count for (name, _), count in self.answers.by_exit.items() if name == model),
            sum(sum(workspace.launches_by_size[0]) for workspace in workspaces),
            stages.get((model, "decode"), Durations()),
            stages.get((model, "inference"), Durations()),
        )

    async def metrics(self) -> bytes:
        counts = (self.requests, self.answers, self.queue, self.reloads)
        return generate_latest(ServerMetrics(self.models.by_name, *counts))

    def keep_sample(self, model: str, image: bytes | str) -> None:
        self._samples[model].offer(partial(as_file, image))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loop, reloads = asyncio.get_running_loop(), set[asyncio.Task[None]]()

        def start_reload() -> None:
            reloads.add(task := loop.create_task(self.reload()))
            task.add_done_callback(reloads.discard)

        if self._reload_on_sighup:
            loop.add_signal_handler(signal.SIGHUP, start_reload)
        try:
            yield
        finally:
            if self._reload_on_sighup:
                loop.add_signal_handler(signal.SIGHUP, lambda: None)
            await asyncio.gather(*reloads)
            async with self._reloading:
                await retire(self.models)
            for samples in self._samples.values():
                samples.close()
            log.info("Stopped, after accepting %d requests", self.queue.accepted)

    async def reload(self) -> None:
        """The old models serve until all the new ones have passed their probes."""
        async with self._reloading:
            try:
                await self.check_health()
                loaded = await asyncio.to_thread(self._load)
            except Exception as error:  # Whatever it is, it must not stop the serving.
                log.error("The reload failed, so the old bundles stay: %s", str(error))
                result = "failed"
            else:
                old, self.models = self.models, loaded
                for notify in self.on_reload:
                    await notify()
                await retire(old)
                del old
                for name, deployment in loaded.by_name.items():
                    log.info("Reloaded %s, at version %s", name, deployment.version)
                result = "ok"
            # A back end's weights are freed with its last reference, which may be in a cycle.
            gc.collect()
            self.reloads[result] += 1

    def _load(self) -> ModelSet[Deployment]:
        return self._deploy(load_models(self.settings), self.models)

    def _deploy(
        self, models: Sequence[Model], replaced: ModelSet[Deployment] | None = None
    ) -> ModelSet[Deployment]:
        with ExitStack() as on_failure:
            for model in models:
                on_failure.callback(model.chain.close)
            manifests = [model.bundle.manifest for model in models]
            self._check(manifests)
            self._open_sample_folders(manifests)
            deployed = deploy(models, self.settings, self.answers, replaced)
            on_failure.pop_all()
        return deployed

    def _open_sample_folders(self, manifests: Sequence[Manifest]) -> None:
        if folder := self.settings.sample_folder:
            each = self.settings.sample_mib * MIB / len(manifests)
            for name in {manifest.name for manifest in manifests} - set(self._samples):
                self._samples[name] = SampleFolder(folder / f"for-{quote(name, safe='')}", each)
