"""The bundles as they were loaded at one time. A reload makes a new set, and retires the old."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Self

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.decision import Scores
from dfbnet.engines.runtime.thresholds import Thresholds
from dfbnet.server.audit.auditor import Auditor
from dfbnet.server.core.errors import UnknownModelError
from dfbnet.server.core.idleness import Idleness
from dfbnet.server.core.worker import Worker
from dfbnet.server.settings import Settings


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

    def __init__(self, models: Sequence[Model], audit_rate: float) -> None:
        self.workers = {model.bundle.manifest.name: Worker(model) for model in models}
        self._idleness = Idleness()
        self.auditors = {
            name: Auditor(worker.model, audit_rate, partial(_when_idle, worker, self._idleness))
            for name, worker in self.workers.items()
            if audit_rate and not worker.model.main_only
        }
        self._audits: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._audits = [asyncio.create_task(auditor.run()) for auditor in self.auditors.values()]

    async def retire(self) -> None:
        await self._idleness.wait()
        for audit in self._audits:
            audit.cancel()
        await asyncio.gather(*self._audits, return_exceptions=True)
        for worker in self.workers.values():
            await asyncio.to_thread(worker.stop)

    def worker(self, name: str | None) -> Worker:
        if name is None:
            return next(iter(self.workers.values()))
        if name not in self.workers:
            raise UnknownModelError(
                f"there is no model {name[:80]!r}; this server has {', '.join(self.workers)}"
            )
        return self.workers[name]

    def check_health(self) -> None:
        for worker in self.workers.values():
            if failure := worker.model.chain.failure:
                raise failure.bare()

    def __enter__(self) -> Self:
        self._idleness.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._idleness.__exit__()


async def _when_idle(
    worker: Worker, idleness: Idleness, pixels: Pixels, thresholds: Thresholds
) -> Scores:
    await idleness.wait()
    (row,) = await worker.run([pixels], thresholds)
    return row.answer()
