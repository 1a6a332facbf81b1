"""Costs from a table, for hardware that need not be here. What comes of them is a forecast."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes
from dfbnet.export.optimizer.result import BodyProfile

if TYPE_CHECKING:
    from dfbnet.export.trial_graphs import TrialGraph


@dataclass(frozen=True)
class TableCosts:
    """A `CostSource` for the optimiser."""

    # By timm's name of the architecture, at `size` pixels. Time is proportional to pixels.
    images_per_second: Mapping[str, float]
    # The full model's name in the table.
    model: str
    # How many times as fast a copy of the model is in int8. A small network gains nothing.
    int8_gain: float = 1
    size: int = 224
    # Images per second by name and size, where the table has other sizes too.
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
