"""The models in this process, and the server's counts, through every reload."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from prometheus_client import generate_latest

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.model import Model
from dfbnet.server.core.counters import AnswerCounters, Durations, ModelUsage, RequestCounters
from dfbnet.server.core.deployment import Deployment
from dfbnet.server.core.history import History
from dfbnet.server.core.inputs import as_file
from dfbnet.server.core.interface import ModelSet
from dfbnet.server.core.loading import deploy, load_models, on_device_of, retire
from dfbnet.server.core.metrics import ServerMetrics
from dfbnet.server.core.model_info import ModelInfo
from dfbnet.server.core.model_state import ModelState
from dfbnet.server.core.queue_usage import QueueUsage
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 1


class LocalHost:
    """Owns the models, and closes them when it stops. For the event loop only."""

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
        self._states: dict[str, ModelState] = {}
        self.models = self._deploy(models)
        # Awaited when the models are new, before the old ones are retired.
        self.on_reload: list[Callable[[], Awaitable[None]]] = []
        self._reloading = asyncio.Lock()
        self._reloads = set[asyncio.Task[None]]()

    async def check_health(self) -> None:
        for deployment in self.models.by_name.values():
            deployment.check_health()

    async def describe(self, model: str) -> ModelInfo:
        return self.models.find(model).describe(list(self.models.by_name))

    async def history(self, model: str) -> History:
        return self.models.find(model).state.history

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

    def keep_sample(self, model: str, image: bytes | str, scores: bytes) -> None:
        if samples := self._states[model].samples:
            samples.offer(partial(as_file, image), len(image), scores)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        if self._reload_on_sighup:
            loop.add_signal_handler(signal.SIGHUP, self._start_reload)
        stopping = asyncio.Event()
        polling = loop.create_task(self._keep_polling(stopping))
        try:
            yield
        finally:
            stopping.set()
            if self._reload_on_sighup:
                loop.add_signal_handler(signal.SIGHUP, lambda: None)
            await polling
            await asyncio.gather(*self._reloads)
            async with self._reloading:
                await retire(self.models)
            await asyncio.gather(*(asyncio.to_thread(item.close) for item in self._states.values()))
            log.info("Stopped, after accepting %d requests", self.queue.accepted)

    async def reload(self, only: Collection[str] | None = None) -> None:
        """The old models serve until all the new ones have passed their probes.

        With `only`, models of other names stay as they are, whatever is now in their folders.
        """
        async with self._reloading:
            try:
                await self.check_health()
                loaded = await asyncio.to_thread(self._load, only)
            except Exception as error:  # Whatever it is, it must not stop the serving.
                log.error("The reload failed, so the old bundles stay: %s", str(error))
                result = "failed"
            else:
                self._close_periods()
                old, self.models = self.models, loaded
                for deployment in loaded.by_name.values():
                    if learning := deployment.state.learning:
                        learning.went_live(deployment.model.bundle)
                for notify in self.on_reload:
                    await notify()
                await retire(old, loaded.by_name.values())
                # A reload may replace a model by one of another name.
                for name in old.by_name.keys() - loaded.by_name.keys():
                    if learning := self._states[name].learning:
                        await asyncio.to_thread(learning.stop_learner)
                del old
                for name, deployment in loaded.by_name.items():
                    if only is None or name in only:
                        log.info("Reloaded %s, at version %s", name, deployment.version)
                result = "ok"
            # A back end's weights are freed with its last reference, which may be in a cycle.
            gc.collect()
            self.reloads[result] += 1

    async def poll(self) -> None:
        """Runs each second: updates the history and the sample, and loads any new version."""
        self._close_periods()
        states = {name: one.state for name, one in self.models.by_name.items() if one.state.samples}
        if states and not self._reloading.locked():
            async with self._reloading:
                new = [
                    name for name, state in states.items() if await asyncio.to_thread(state.poll)
                ]
            if new:
                # Not awaited, so that the history continues while the new version loads.
                self._start_reload(new)

    async def _keep_polling(self, stopping: asyncio.Event) -> None:
        while not stopping.is_set():
            try:
                await self.poll()
            except Exception:  # Whatever it is, it must not stop the serving.
                log.exception("The server's periodic tasks failed, and will be retried")
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _POLL_SECONDS)

    def _start_reload(self, only: Collection[str] | None = None) -> None:
        self._reloads.add(task := asyncio.create_task(self.reload(only)))
        task.add_done_callback(self._reloads.discard)

    def _close_periods(self) -> None:
        for deployment in self.models.by_name.values():
            deployment.close_period()

    def _load(self, only: Collection[str] | None) -> ModelSet[Deployment]:
        live = {name: item.model for name, item in self.models.by_name.items()}
        kept = [model for name, model in live.items() if only is not None and name not in only]
        return self._deploy(load_models(self.settings, kept, [*live.values()]), self.models, kept)

    def _deploy(
        self,
        models: Sequence[Model],
        replaced: ModelSet[Deployment] | None = None,
        kept: Sequence[Model] = (),
    ) -> ModelSet[Deployment]:
        with ExitStack() as on_failure:
            for model in models:
                if not any(model is item for item in kept):
                    on_failure.enter_context(model)
            self._check([model.bundle.manifest for model in models])
            for model in models:
                if (name := model.bundle.manifest.name) not in self._states:
                    self._states[name] = ModelState(
                        model.bundle, on_device_of(model, self.settings)
                    )
            deployed = deploy(models, self.settings, self.answers, self._states, replaced)
            on_failure.pop_all()
        return deployed
