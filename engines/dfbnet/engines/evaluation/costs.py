"""What an image costs on this back end, by the exit that answers it."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.full_queue import mixed_exits, time_full_queue
from dfbnet.engines.evaluation.time_slices import Replay
from dfbnet.engines.evaluation.timing import THOROUGH, Effort, Load, time_interleaved
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.task import Classes
from dfbnet.engines.runtime.workspace import Workspace

log = logging.getLogger(__name__)

# An image at the last exit has been through all of the full model. Noise may hide this much of it.
_LEAST_AT_LAST_EXIT = 0.9
TOO_BUSY = "the machine is too busy to time the model well; run this again when it is idle"


@dataclass(frozen=True)
class Costs:
    # Milliseconds per image, from pixels to answer, by outcome. Fusion comes last, and is free.
    outcome_ms: NDArray[np.float64]
    # The full model alone, under the name of the JSON key.
    main_ms: float
    # False if the timings contradicted each other.
    is_steady: bool = True
    # The model in int8 alone, where that was timed.
    int8_ms: float | None = None

    def ms(self, outcomes: Classes) -> float:
        return float(self.outcome_ms[outcomes].mean())

    def speedup(self, outcomes: Classes) -> float:
        return self.main_ms / self.ms(outcomes)

    def made_possible(self, outcomes: Classes) -> Self:
        """Scaled up, if need be, so that speed-up <= 1 / (the share that runs the full model)."""
        short = float(np.mean(outcomes >= len(self.outcome_ms) - 2)) * self.speedup(outcomes)
        is_steady = self.is_steady and short * _LEAST_AT_LAST_EXIT <= 1
        return replace(self, outcome_ms=self.outcome_ms * max(1, short), is_steady=is_steady)


def check_batch_size(model: Model, batch_size: int) -> None:
    if batch_size > (limit := model.bundle.manifest.max_batch):
        raise DfbnetError(
            f"--batch-size is {batch_size}, but the bundle was exported with --max-batch {limit}"
        )


def measure_costs(model: Model, full: Model, batch_size: int, effort: Effort = THOROUGH) -> Costs:
    """Times the real chain, its overhead included, interleaved with the full model alone."""
    exits, probes = model.bundle.manifest.exits, list(Probes.read(model.bundle).pixels)
    arms = [*((model.chain, index) for index in range(exits)), (full.chain, 0)]
    loads = [Load.through(chain, probes, [at] * batch_size, batch_size) for chain, at in arms]
    # As in service: the deeper segments run now and then, on cold caches, and the full model
    # runs again and again.
    turns = [arm for deeper in range(exits) for arm in (0, 0, deeper)] + [exits] * 4
    workspace = model.chain.workspace
    times = time_interleaved(workspace.device, loads, turns, effort, Replay(workspace, rows=1))
    *by_exit, main_ms = times.ms
    # A deeper exit cannot cost less, whatever the noise says.
    costs = Costs(np.maximum.accumulate([*by_exit, by_exit[-1]]), main_ms, times.is_steady)
    return costs.made_possible(np.array([exits - 1]))


def as_served(
    costs: Costs,
    outcomes: Classes,
    model: Model,
    full: Model,
    batch_size: int,
    int8: Workspace | None = None,
) -> Costs:
    """`costs`, scaled to what this mix of outcomes takes in a full queue.

    `costs` were timed with batches that leave together. In service, survivors wait and are padded.
    `int8` is the model in int8 alone, which is then timed as a second baseline.
    """
    last = model.bundle.manifest.exits - 1
    if batch_size > 1 or int8:
        ratios = np.bincount(outcomes.clip(max=last), minlength=last + 1) / len(outcomes)
        exits = mixed_exits(ratios.tolist(), batch_size, on_cpu=model.gpu is None)
        cascade = model.chain.workspace
        baselines = [*filter(None, [int8]), full.chain.workspace]
        probes = list(Probes.read(model.bundle).pixels)
        times = time_full_queue(model.chain.task, cascade, exits, baselines, probes, batch_size)
        ms, *int8_ms, main_ms = times.ms
        scaled = costs.outcome_ms * ms / costs.ms(np.array(exits))
        costs = Costs(scaled, main_ms, costs.is_steady and times.is_steady, *int8_ms)
    costs = costs.made_possible(outcomes)
    if not costs.is_steady:
        log.warning("The speed-up is not to be trusted: %s", TOO_BUSY)
    return costs
