"""The bundles as they were loaded at one time. A reload makes a new set, and retires the old."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import leaving_at
from dfbnet.server.core.deployment import Deployment
from dfbnet.server.core.errors import UnknownModelError
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)


def load_models(settings: Settings) -> list[Model]:
    """All of them or, with nothing left open, none."""
    models: dict[str, Model] = {}
    with ExitStack() as on_failure:
        for folder in settings.bundles:
            model = Model.load(folder, **settings.model_options)
            on_failure.callback(model.chain.close)
            name = model.bundle.manifest.name
            if models.setdefault(name, model) is not model:
                raise DfbnetError(
                    f"two bundles are named {name!r}; give one another with `export-engines --name`"
                )
        on_failure.pop_all()
    return list(models.values())


class ModelRegistry:
    """Entered by each request that it works on, which keeps it from being retired."""

    def __init__(
        self, models: Sequence[Model], settings: Settings, replaced: Self | None = None
    ) -> None:
        deployments = {}
        with ExitStack() as on_failure:
            for model in models:
                on_failure.callback(model.chain.close)
            before = replaced.deployments.values() if replaced else ()
            by_folder = {item.model.bundle.folder: item for item in before}
            for model in models:
                old = by_folder.get(model.bundle.folder)
                deployment = deployments[model.bundle.manifest.name] = _deploy(model, settings, old)
                on_failure.callback(deployment.stop)
            on_failure.pop_all()
        self.deployments: Mapping[str, Deployment] = deployments
        self._requests = 0
        self._unused = asyncio.Event()

    async def retire(self) -> None:
        while self._requests:
            self._unused.clear()
            await self._unused.wait()
        for deployment in self.deployments.values():
            await asyncio.to_thread(deployment.stop)

    def find(self, name: str | None) -> Deployment:
        if name is None:
            return next(iter(self.deployments.values()))
        if name not in self.deployments:
            raise UnknownModelError(
                f"there is no model {name[:80]!r}; this server has {', '.join(self.deployments)}"
            )
        return self.deployments[name]

    def check_health(self) -> None:
        for deployment in self.deployments.values():
            for worker in deployment.workers:
                if failure := worker.model.chain.failure:
                    raise failure.bare()

    def __enter__(self) -> Self:
        self._requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._requests -= 1
        if not self._requests:
            self._unused.set()


def _deploy(model: Model, settings: Settings, old: Deployment | None) -> Deployment:
    """A reload is never refused for want of a certificate: the new model's answers must go live."""
    manifest = model.bundle.manifest
    was_certified = old is not None and (old.model.certificate is not None or old.exits_held)
    is_safe = model.certificate or settings.max_disagreement or set(model.thresholds[:-1]) <= {1}
    if is_safe or not was_certified:
        return Deployment(model, settings)
    if settings.allow_uncertified or not model.bundle.has_exported_thresholds():
        log.warning("%s was certified, and its new thresholds are not", manifest.name)
        return Deployment(model, settings)
    log.error(
        "%s was certified, and its new version is not, so it is served with its exits closed. "
        "Run `dfbnet calibrate` or `dfbnet rollback` on %s, and reload; or serve with "
        "--allow-uncertified",
        *(manifest.name, model.bundle.folder),
    )
    closed = replace(model, thresholds=leaving_at(manifest.exits - 1, manifest.exits))
    return Deployment(closed, settings, exits_held=True)
