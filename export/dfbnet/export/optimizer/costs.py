"""What candidates and cascades cost: timed on a back end, or looked up in a table."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs, as_served, measure_costs
from dfbnet.engines.evaluation.time_slices import Replay
from dfbnet.engines.evaluation.timing import Effort, Load, time_interleaved
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes
from dfbnet.export.optimizer.result import BodyProfile

if TYPE_CHECKING:
    from dfbnet.export.optimizer.runner import Runner
    from dfbnet.export.trial_graphs import TrialGraph

_EFFORT = Effort(seconds=0.5, rounds=5)


class CostSource(Protocol):
    def of_body(self, profile: BodyProfile, graph: "TrialGraph") -> float:
        """From the pixels to a body's features, as a share of the full model's time."""

    def of_exits(self, cascade: Model, planned: Costs) -> Costs:
        """Of an exported cascade, for which the costs of its bodies add up to `planned`."""

    def in_service(
        self, cascade: Model, costs: Costs, outcomes: Classes, int8: "TrialGraph | None"
    ) -> Costs:
        """`costs`, for this mix of outcomes, beside the model in `int8` alone."""


@dataclass(frozen=True)
class BackendCosts:
    runner: "Runner"
    full_model: "TrialGraph"

    def of_body(self, profile: BodyProfile, graph: "TrialGraph") -> float:
        runner, rows = self.runner, self.runner.target.batch_size
        with runner.opened(graph) as body, runner.opened(self.full_model) as full:
            for workspace in (body, full):
                runner.run(workspace, [row % len(runner.sample) for row in range(rows)])
            # Without the upload, which a chain makes once, however many exits it has.
            loads = [Load.replaying(Replay(item, rows)) for item in (body, full)]
            # As in service, the branch runs a few times for each run of the full model.
            own, whole = time_interleaved(full.device, loads, (1, 0, 0, 0), _EFFORT).ms
        return own / whole

    def of_exits(self, cascade: Model, planned: Costs) -> Costs:
        with cascade.load_full_model() as full:
            return measure_costs(cascade, full, self.runner.target.batch_size)

    def in_service(
        self, cascade: Model, costs: Costs, outcomes: Classes, int8: "TrialGraph | None"
    ) -> Costs:
        with (
            cascade.load_full_model() as full,
            self.runner.opened(int8) if int8 else nullcontext() as baseline,
        ):
            return as_served(
                costs, outcomes, cascade, full, self.runner.target.batch_size, baseline
            )


@dataclass(frozen=True)
class TableCosts:
    """Of hardware that need not be here. Whatever comes of them is a forecast."""

    # By timm's name of the architecture, at `size` pixels. Time is taken to follow the pixels.
    images_per_second: Mapping[str, float]
    # Which of those the model is.
    model: str
    # How many times as fast a copy of the model is in int8. A small network gains nothing.
    int8_gain: float = 1
    size: int = 224
    # The same by name and size, where the table has other sizes too.
    at_other_sizes: Mapping[tuple[str, int], float] = field(default_factory=dict)

    def of_body(self, profile: BodyProfile, graph: "TrialGraph | None" = None) -> float:
        model = self._rate(self.model, self.size)
        if profile.small_network and profile.size:
            return model / self._rate(profile.small_network, profile.size)
        return profile.work / (self.int8_gain if profile.int8 else 1)

    def of_exits(self, cascade: Model, planned: Costs) -> Costs:
        return planned

    def in_service(
        self, cascade: Model, costs: Costs, outcomes: Classes, int8: "TrialGraph | None"
    ) -> Costs:
        return replace(costs, int8_ms=costs.main_ms / self.int8_gain if int8 else None)

    def _rate(self, network: str, size: int) -> float:
        # After the dot comes the name of the weights.
        if (name := network.partition(".")[0]) not in self.images_per_second:
            known = ", ".join(self.images_per_second)
            raise DfbnetError(f"the table of costs has no {name}; it has {known}")
        rates = {own: rate for (of, own), rate in self.at_other_sizes.items() if of == name}
        rates[self.size] = self.images_per_second[name]
        nearest = min(rates, key=lambda own: abs(own - size))
        return rates[nearest] * (nearest / size) ** 2
