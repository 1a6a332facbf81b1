"""What it gains to merge the survivors of several batches before the deeper segments."""

import random
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.cli import options
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.scheduler import MAX_WAIT, Scheduler
from dfbnet.engines.terminal import run_program
from dfbnet.export import default_bundle
from latency import load_images

_IN_FLIGHT = 256
_SIMULATED_IMAGES = 50_000
_MAX_REAL_IMAGES = 2000
# What 31 more rows add to a launch, in the cost model.
_FULL_BATCH_COSTS = 1.25


@dataclass(frozen=True)
class Simulated:
    per_second: float
    p99_seconds: float


def simulate(costs: Sequence[float], depths: Sequence[int], max_wait: float) -> Simulated:
    """The real scheduler, on a clock that each launch moves on by its modelled cost."""
    now, waits, draw = 0.0, list[float](), random.Random(0)
    scheduler = Scheduler[tuple[float, int]](len(costs), 32, max_wait, lambda: now)
    scheduler.add((now, draw.choice(depths)) for _ in range(_IN_FLIGHT))
    while len(waits) < _SIMULATED_IMAGES and (step := scheduler.next_step()):
        now += costs[step.segment] * (1 + (_FULL_BATCH_COSTS - 1) * (len(step.rows) - 1) / 31)
        leaving = [arrived for arrived, depth in step.rows if depth == step.segment]
        waits += (now - arrived for arrived in leaving)
        if survivors := [row for row in step.rows if row[1] > step.segment]:
            scheduler.advance(step.segment, survivors)
        scheduler.add([(now, draw.choice(depths)) for _ in leaving])
    return Simulated(len(waits) / now, float(np.percentile(waits, 99)))


def merging(
    data: Annotated[Path, typer.Option(help="Images, which set the mix of exits.")],
    bundle: Annotated[Path | None, typer.Argument(help="By default, the bundled model.")] = None,
    launch_ms: Annotated[
        list[float] | None, typer.Option(help="The simulated cost of a launch; repeat it for more.")
    ] = None,
    device: options.DeviceOption = None,
) -> None:
    """With a full queue: measured on this machine, and simulated with a GPU's kind of costs."""
    place = options.parse_device(device)
    model = Model.load(bundle or default_bundle(place), device=place)
    images, _ = load_images(data, model.bundle.manifest, no_labels=True)
    images = random.Random(0).sample(images, min(len(images), _MAX_REAL_IMAGES))
    # Survivors that may not wait are always overdue, and so go on alone.
    chains = {wait: Chain(model.chain.workspace, wait) for wait in (0, MAX_WAIT)}
    seconds, depths = dict.fromkeys(chains, 0.0), list[int]()
    with closing(model.chain):
        for start in range(0, len(images), _IN_FLIGHT):
            turn = images[start : start + _IN_FLIGHT]
            for wait, chain in chains.items():
                started = perf_counter()
                rows = chain.complete(turn, [model.thresholds] * len(turn))
                seconds[wait] += perf_counter() - started
            depths += (len(row.scores) - 1 for row in rows)
    apart, merged = (len(images) / seconds[wait] for wait in chains)
    print(f"Measured on {model.device}: {merged / apart:.2f}x the {apart:.0f}/s without merging")

    print(f"Simulation, in which a batch of 32 costs {_FULL_BATCH_COSTS} times a batch of 1:")
    for cost in launch_ms or [0.1, 0.3, 1]:
        costs = [cost / 1000] * len(model.thresholds)
        alone, together = (simulate(costs, depths, wait) for wait in chains)
        print(
            f"  {cost:g} ms a launch: {together.per_second / alone.per_second:.2f}x the rate; "
            f"p99 {alone.p99_seconds * 1000:.1f} ms apart, {together.p99_seconds * 1000:.1f} merged"
        )


if __name__ == "__main__":
    run_program(lambda: typer.run(merging))
