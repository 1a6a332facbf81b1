"""What candidates and cascades cost. The back end times them, unless a caller gives the costs."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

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
        """The time from the pixels to a body's features, as a share of the full model's."""

    def of_exits(self, cascade: Model, planned: Costs) -> Costs:
        """The costs of an exported cascade. Those of its bodies add up to `planned`."""

    def in_service(
        self, cascade: Model, costs: Costs, outcomes: Classes, int8: "TrialGraph | None"
    ) -> Costs:
        """`costs` for this mix of outcomes, with the model in `int8` as a second baseline."""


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
