"""One bundle in service: its chains, and whatever watches or steers its answers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from dfbnet.engines.evaluation.costs import measure_costs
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
from dfbnet.server.audit.savings import SavingsWatch
from dfbnet.server.audit.steering import Steering
from dfbnet.server.core.chains import Chains
from dfbnet.server.core.counters import AnswerCounters
from dfbnet.server.settings import Settings


class Deployment:
    def __init__(
        self, model: Model, settings: Settings, counters: AnswerCounters, exits_held: bool = False
    ) -> None:
        """With `exits_held`, the model's own thresholds were set aside for closed ones."""
        self.model = model
        self.manifest = manifest = model.bundle.manifest
        self.version = manifest.version
        self.exits_held = exits_held
        self.auditor: Auditor | None = None
        self.steering: Steering | None = None
        self._counters = counters
        with ExitStack() as on_failure:

            def opened(copy: Model) -> Model:
                on_failure.callback(copy.chain.close)
                return copy

            copies = [opened(model), *map(opened, map(model.copy_on, settings.devices[1:]))]
            groups = [copies]
            if settings.max_disagreement and manifest.exits > 1:
                groups.append([opened(copy.load_main_stream()) for copy in copies])
                # A GPU that is worth saving runs full batches.
                batch = 1 if model.gpu is None else manifest.max_batch
                costs = measure_costs(model, batch, groups[1][0])
                self.steering = Steering(
                    model, costs, settings.max_disagreement, settings.audit_rate
                )
            elif settings.audit_rate and not model.main_only:
                self.auditor = Auditor(model, settings.audit_rate)
            # The cascade's and, under steering, the main stream's.
            self._chains = [Chains(group, settings.step_timeout) for group in groups]
            on_failure.pop_all()
        self.workspaces = self._chains[0].workspaces
        self._savings = SavingsWatch(model, self.workspaces)

    @property
    def thresholds(self) -> Thresholds:
        """Those that a request without its own would get now."""
        if not self.steering:
            return self.model.thresholds
        exits = self.manifest.exits
        return self.steering.thresholds() or leaving_at(exits - 1, exits)

    def compute_saved(self) -> float | None:
        """The share of the main stream's time since the load, net of branches and audits."""
        return self.steering.info().compute_saved if self.steering else self._savings.saved()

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
        if not (self.steering or model.main_only):
            self._savings.note(len(rows))

    def check_health(self) -> None:
        for chains in self._chains:
            chains.check_health()

    def stop(self) -> None:
        for chains in self._chains:
            chains.stop()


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
