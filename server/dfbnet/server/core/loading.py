"""Putting bundles into service, at the start and at a reload, and taking them out of it."""

import asyncio
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from dfbnet.engines.bundle.goal import check_min_recall
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.learning.messages import check_learnable
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import leaving_at
from dfbnet.server.core.counters import AnswerCounters
from dfbnet.server.core.deployment import Deployment
from dfbnet.server.core.interface import ModelSet
from dfbnet.server.core.model_state import ModelState
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)


def load_models(
    settings: Settings, kept: Sequence[Model] = (), live: Sequence[Model] = ()
) -> list[Model]:
    """Loads every bundle, or fails and leaves nothing open.

    A model in `kept` is reused for its folder. The folder of a model in `live` loads on that
    model's device, or fails.
    """
    models: dict[str, Model] = {}
    by_folder = {model.bundle.folder: model for model in kept}
    pinned = {model.bundle.folder: on_device_of(model, settings) for model in live}
    with ExitStack() as on_failure:
        for folder in settings.bundles:
            options = pinned.get(folder, settings).model_options
            model = by_folder.get(folder) or Model.load(folder, **options)
            if folder not in by_folder:
                on_failure.enter_context(model)
            name = model.bundle.manifest.name
            if settings.learn:
                check_learnable(model.bundle.manifest)
            if models.setdefault(name, model) is not model:
                raise DfbnetError(
                    f"two bundles are named {name!r}; rename one with `export-engines --name`"
                )
        if not any(model.bundle.manifest.task.has_recall for model in models.values()):
            check_min_recall(model.bundle.manifest.task, settings.min_recall)
        on_failure.pop_all()
    return list(models.values())


def on_device_of(model: Model, settings: Settings) -> Settings:
    """Pins the device, since an automatic choice falls back to the CPU on a full GPU."""
    if settings.devices[0] is not None:
        return settings
    return settings.model_copy(update={"device": "cpu" if model.gpu is None else model.gpu})


def deploy(
    models: Sequence[Model],
    settings: Settings,
    counters: AnswerCounters,
    states: Mapping[str, ModelState],
    replaced: ModelSet[Deployment] | None = None,
) -> ModelSet[Deployment]:
    """Deploys every model, or fails and leaves no thread running."""
    before = replaced.by_name.values() if replaced else ()
    by_folder = {item.model.bundle.folder: item for item in before}
    deployments = []
    with ExitStack() as on_failure:
        for model in models:
            old = by_folder.get(model.bundle.folder)
            if old and old.model is model:
                deployments.append(old)
                continue
            held = _must_hold_exits(model, settings, old)
            served = _with_exits_closed(model) if held else model
            state = states[model.bundle.manifest.name]
            deployments.append(Deployment(served, settings, counters, state, held, old))
            on_failure.callback(deployments[-1].stop)
        on_failure.pop_all()
    for deployment in deployments:
        if deployment.auditor:
            deployment.auditor.go_live()
    return ModelSet(deployments, replaced.generation + 1 if replaced else 0)


async def retire(models: ModelSet[Deployment], kept: Iterable[Deployment] = ()) -> None:
    await models.wait_until_unused()
    for deployment in {*models.by_name.values()} - {*kept}:
        await asyncio.to_thread(deployment.stop)
        deployment.close_period()


def _must_hold_exits(model: Model, settings: Settings, old: Deployment | None) -> bool:
    """A reload is never refused for want of a certificate: the new model's answers must go live."""
    manifest = model.bundle.manifest
    was_certified = old is not None and (old.model.certificate is not None or old.exits_held)
    has_budget = settings.goal_for(model.bundle) is not None
    is_safe = model.certificate or has_budget or set(model.thresholds[:-1]) <= {1}
    if is_safe or not was_certified:
        return False
    if settings.allow_uncertified or _were_chosen_uncertified(model):
        log.warning(
            "%s was certified, and its new thresholds are not, so it claims no bound", manifest.name
        )
        return False
    log.error(
        "%s was certified, and its new version is not, so it is served with its exits closed. "
        "Run `dfbnet calibrate` or `dfbnet rollback` on %s, and reload; or serve with "
        "--allow-uncertified",
        *(manifest.name, model.bundle.folder),
    )
    return True


def _were_chosen_uncertified(model: Model) -> bool:
    """True after `calibrate --speedup`. A certificate that fails here still asks for a bound."""
    bundle = model.bundle
    stored = bundle.last_certificate
    is_from_a_proof = stored and stored.thresholds == model.thresholds
    return not (is_from_a_proof or bundle.has_exported_thresholds())


def _with_exits_closed(model: Model) -> Model:
    exits = model.bundle.manifest.exits
    return replace(model, thresholds=leaving_at(exits - 1, exits))
