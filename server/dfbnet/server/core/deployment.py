"""One bundle in service: its chains, and whatever watches or steers its answers."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from dfbnet.engines.errors import BackendError
from dfbnet.engines.evaluation.timing import QUICK, THOROUGH
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.chain import AnswerHook, ImageRow
from dfbnet.engines.runtime.thresholds import (
    Thresholds,
    ThresholdsLike,
    leaving_at,
    resolve_thresholds,
)
from dfbnet.server.audit.auditor import Auditor
from dfbnet.server.audit.savings import Prices, Savings
from dfbnet.server.audit.steering import Steering, SteeringInfo
from dfbnet.server.core.chains import Chains
from dfbnet.server.core.counters import AnswerCounters
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)


class Deployment:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        counters: AnswerCounters,
        exits_held: bool = False,
        replaced: "Deployment | None" = None,
    ) -> None:
        """With `exits_held`, the model's own thresholds were set aside for closed ones."""
        self.model = model
        self.manifest = manifest = model.bundle.manifest
        self.version = manifest.version
        self.exits_held = exits_held
        self.auditor: Auditor | None = None
        self.steering: Steering | None = None
        self._counters = counters
        self._has_exits = model.chain.workspace.segments > 1
        # A card that the old version keeps busy cannot be timed as well as it was at the start.
        prices = replaced._prices if replaced and _costs_the_same(model, replaced.model) else None
        if settings.exact_resize and manifest.resizing("exact") != "exact":
            log.warning(
                "The certificate of %s was proved without --exact-resize, which rounds otherwise; "
                "`dfbnet calibrate --exact-resize` proves it with that",
                manifest.name,
            )
        with ExitStack() as on_failure:

            def opened(copy: Model) -> Model:
                on_failure.callback(copy.chain.close)
                return copy

            copies = [opened(model), *map(opened, map(model.copy_on, settings.devices[1:]))]
            groups = [copies]
            if settings.max_disagreement and manifest.exits > 1:
                groups.append([opened(copy.load_main_stream()) for copy in copies])
                prices = prices or Prices.measure(model, groups[1][0], THOROUGH)
                self.steering = Steering(
                    model, prices.costs, settings.max_disagreement, settings.audit_rate
                )
            else:
                prices = prices or (_quick_prices(model) if self._has_exits else None)
                if settings.audit_rate and not model.main_only:
                    self.auditor = Auditor(model, settings.audit_rate)
            # The cascade's and, under steering, the main stream's.
            self._chains = [Chains(group, settings.step_timeout) for group in groups]
            on_failure.pop_all()
        self.workspaces = self._chains[0].workspaces
        workspaces = (chains.workspaces for chains in self._chains)
        self._prices: Prices | None = prices
        self._savings = Savings(manifest.name, prices, *workspaces) if prices else None

    @property
    def thresholds(self) -> Thresholds:
        """Those that a request without its own would get now."""
        if not self.steering:
            return self.model.thresholds
        exits = self.manifest.exits
        return self.steering.thresholds() or leaving_at(exits - 1, exits)

    def compute_saved(self) -> float | None:
        """The share of the main stream's time since the load, net of branches and audits."""
        if self._savings:
            return self._savings.saved()
        return 0 if not self._has_exits and self.workspaces[0].rows_run(0) else None

    def steering_info(self) -> SteeringInfo | None:
        return self.steering.info(self.compute_saved()) if self.steering else None

    def route(self, thresholds: ThresholdsLike) -> "LocalRoute":
        self.check_health()
        cascade, steering = self._chains[0], self.steering
        if not steering:
            resolved = self.model.resolve(thresholds)
            auditor = self.auditor if resolved == self.model.thresholds else None
            return LocalRoute(self, cascade, resolved, auditor.note_answer if auditor else None)
        if thresholds is not None:
            return LocalRoute(self, cascade, resolve_thresholds(thresholds, self.thresholds), None)
        if live := steering.thresholds():
            return LocalRoute(self, cascade, live, steering.note_answer)
        main = self._chains[1]
        return LocalRoute(self, main, main.model.resolve(None), steering.note_bypassed)

    def note_answered(self, model: Model, rows: Sequence[ImageRow]) -> None:
        self._counters.note(model, self.version, rows)
        # Steering bypasses exits that do not pay, so it needs no warning.
        if self._savings and not self.steering:
            self._savings.note(len(rows))

    def check_health(self) -> None:
        for chains in self._chains:
            chains.check_health()

    def stop(self) -> None:
        for chains in self._chains:
            chains.stop()


def _costs_the_same(*models: Model) -> bool:
    kinds = {(m.segment_hashes, m.bundle.manifest.max_batch, m.backend, m.device) for m in models}
    return len(kinds) == 1


def _quick_prices(model: Model) -> Prices | None:
    """The main stream is loaded only for this, and a server must start without it if need be."""
    try:
        main = model.load_main_stream()
    except BackendError as error:
        log.warning("No savings will be shown, as the main stream cannot be timed: %s", error)
        return None
    with closing(main.chain):
        return Prices.measure(model, main, QUICK)


@dataclass(slots=True)
class LocalRoute:
    deployment: Deployment
    chains: Chains
    thresholds: Thresholds
    on_answer: AnswerHook | None

    def submit(self, rows: Sequence[ImageRow]) -> None:
        self.chains.submit(rows)

    def predict(self, row: ImageRow) -> Prediction:
        return self.chains.model.predict(row)

    def note_answered(self, rows: Sequence[ImageRow]) -> None:
        self.deployment.note_answered(self.chains.model, rows)

    def close(self) -> None:
        """The chain sees for itself that a row is unwanted."""
