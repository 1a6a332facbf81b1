"""One bundle in service: its chain, and whatever watches or steers its answers."""

from contextlib import ExitStack
from typing import NamedTuple

from dfbnet.engines.evaluation.costs import measure_costs
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import AnswerHook
from dfbnet.engines.runtime.thresholds import (
    Thresholds,
    ThresholdsLike,
    leaving_at,
    resolve_thresholds,
)
from dfbnet.server.audit.auditor import Auditor
from dfbnet.server.audit.savings import SavingsWatch
from dfbnet.server.audit.steering import Steering
from dfbnet.server.core.worker import Worker
from dfbnet.server.settings import Settings


class Route(NamedTuple):
    worker: Worker
    thresholds: Thresholds
    on_answer: AnswerHook | None


class Deployment:
    def __init__(self, model: Model, settings: Settings, exits_held: bool = False) -> None:
        """With `exits_held`, the model's own thresholds were set aside for closed ones."""
        self.model = model
        self.exits_held = exits_held
        self.version = model.bundle.manifest.version
        self.auditor: Auditor | None = None
        self.steering: Steering | None = None
        self.savings = SavingsWatch(model)
        with ExitStack() as stack:
            stack.callback(model.chain.close)
            if settings.max_disagreement and model.bundle.manifest.exits > 1:
                main = model.load_main_stream()
                stack.callback(main.chain.close)
                # A GPU that is worth saving runs full batches.
                batch = 1 if model.gpu is None else model.bundle.manifest.max_batch
                costs = measure_costs(model, batch, main)
                self.steering = Steering(
                    model, costs, settings.max_disagreement, settings.audit_rate
                )
                self.workers = [Worker(model), Worker(main)]
            else:
                self.workers = [Worker(model)]
                if settings.audit_rate and not model.main_only:
                    self.auditor = Auditor(model, settings.audit_rate)
            stack.pop_all()

    @property
    def thresholds(self) -> Thresholds:
        """Those that a request without its own would get now."""
        if not self.steering:
            return self.model.thresholds
        exits = self.model.bundle.manifest.exits
        return self.steering.thresholds() or leaving_at(exits - 1, exits)

    def compute_saved(self) -> float | None:
        """The share of the main stream's time since the load, net of branches and audits."""
        return self.steering.info().compute_saved if self.steering else self.savings.saved()

    def route(self, thresholds: ThresholdsLike) -> Route:
        cascade, steering = self.workers[0], self.steering
        if not steering:
            resolved = self.model.resolve(thresholds)
            auditor = self.auditor if resolved == self.model.thresholds else None
            return Route(cascade, resolved, auditor.note_answer if auditor else None)
        if thresholds is not None:
            return Route(cascade, resolve_thresholds(thresholds, self.thresholds), None)
        if live := steering.thresholds():
            return Route(cascade, live, steering.note_answer)
        main = self.workers[1]
        return Route(main, main.model.resolve(None), steering.note_bypassed)

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()
