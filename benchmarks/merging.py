"""What it gains to merge the survivors of several batches before the deeper segments."""

import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, TypeAlias

import numpy as np
import typer

from dfbnet.engines.backends.devices.cuda import gpu_buckets
from dfbnet.engines.cli import options
from dfbnet.engines.evaluation.timing import Load, time_interleaved
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.row import ImageRow
from dfbnet.engines.runtime.scheduler import MIN_WAIT, Scheduler
from dfbnet.engines.terminal import run_program
from dfbnet.export import default_bundle
from latency import load_images

BATCH = 32
_IN_FLIGHT = 256
_SIMULATED_IMAGES = 50_000
_MAX_REAL_IMAGES = 500
# A full model of 50 ms behind two small networks, and the share of images that each answers.
LARGE_SECONDS, LARGE_SHARES = (0.003, 0.0155, 0.05), (0.55, 0.2, 0.25)

# The seconds that a segment takes for so many rows.
LaunchCost: TypeAlias = Callable[[int, int], float]


def nearly_flat(seconds: float, segment: int, rows: int) -> float:
    """A small network, whose full batch costs 1.25 times one image."""
    return seconds * (1 + 0.25 * (rows - 1) / (BATCH - 1))


def by_padded_size(full_seconds: Sequence[float], segment: int, rows: int) -> float:
    """A large network, which keeps the GPU busy at any batch."""
    buckets = gpu_buckets(BATCH)
    return full_seconds[segment] * buckets[bisect_left(buckets, rows)] / BATCH


@dataclass(frozen=True)
class Simulated:
    per_second: float
    p99_seconds: float
    # The time that it took, over what the same rows would take in full batches.
    over_full_batches: float


def simulate(cost: LaunchCost, shares: Sequence[float], wait: float | None = None) -> Simulated:
    """The real scheduler, with a full queue, on a clock that each launch moves on by its cost.

    With `wait`, survivors wait that many seconds, whatever their launch would waste.
    """
    now, in_full_batches, waits, draw = 0.0, 0.0, list[float](), random.Random(0)

    def waste(segment: int, rows: int) -> float:
        return cost(segment, rows) - cost(segment, BATCH) * rows / BATCH if wait is None else 0

    def arrivals(count: int) -> list[tuple[float, int]]:
        return [(now, depth) for depth in draw.choices(range(len(shares)), shares, k=count)]

    least = MIN_WAIT if wait is None else wait
    scheduler = Scheduler[tuple[float, int]]([BATCH] * len(shares), waste, least, lambda: now)
    scheduler.add(arrivals(_IN_FLIGHT))
    while len(waits) < _SIMULATED_IMAGES and (step := scheduler.next_step()):
        now += cost(step.segment, len(step.rows))
        in_full_batches += cost(step.segment, BATCH) * len(step.rows) / BATCH
        leaving = [arrived for arrived, depth in step.rows if depth == step.segment]
        waits += (now - arrived for arrived in leaving)
        if survivors := [row for row in step.rows if row[1] > step.segment]:
            scheduler.advance(step.segment, survivors)
        scheduler.add(arrivals(len(leaving)))
    return Simulated(len(waits) / now, float(np.percentile(waits, 99)), now / in_full_batches)


def measure(model: Model, data: Path) -> list[float]:
    """Prints the gain on this machine, and returns the share of images at each exit."""
    images, _ = load_images(data, model.bundle.manifest, no_labels=True)
    images = random.Random(0).sample(images, min(len(images), _MAX_REAL_IMAGES))
    merging, workspace = model.chain, model.chain.workspace
    exits = [
        len(row.scores) - 1 for row in merging.complete(images, [model.thresholds] * len(images))
    ]
    # Survivors that may not wait are always overdue, and so go on alone.
    impatient = Scheduler[ImageRow](workspace.batches, lambda *_: 0, 0)
    chains = (merging, Chain(workspace, merging.task, impatient))
    loads = [Load.through(chain, images, exits, len(exits)) for chain in chains]
    merged, apart = time_interleaved(workspace.device, loads).ms
    print(f"Measured on {model.device}: {apart / merged:.2f}x the {1000 / apart:.0f}/s unmerged")
    return list(np.bincount(exits, minlength=workspace.segments) / len(exits))


def merging(
    data: Annotated[Path, typer.Option(help="Images, which set the mix of exits.")],
    bundle: Annotated[Path | None, typer.Argument(help="By default, the bundled model.")] = None,
    launch_ms: Annotated[
        list[float] | None, typer.Option(help="The simulated cost of a launch; repeat it for more.")
    ] = None,
    device: options.DeviceOption = None,
) -> None:
    """With a full queue: measured on this machine, and simulated with a GPU's kinds of costs."""
    place = options.parse_device(device)
    with Model.load(bundle or default_bundle(place), device=place) as model:
        shares = measure(model, data)

    print("Simulation of that mix, in which a batch of 32 costs 1.25 times a batch of 1:")
    for ms in launch_ms or [0.1, 0.3, 1]:
        alone, together = (simulate(partial(nearly_flat, ms / 1000), shares, w) for w in (0, None))
        print(
            f"  {ms:g} ms a launch: {together.per_second / alone.per_second:.2f}x the rate; "
            f"p99 {alone.p99_seconds * 1000:.1f} ms apart, {together.p99_seconds * 1000:.1f} merged"
        )

    print("Simulation of a full model of 50 ms, with time in proportion to the padded batch:")
    full_rate = BATCH / LARGE_SECONDS[-1]
    for name, wait in (("waiting 2 ms", MIN_WAIT), ("as served", None)):
        run = simulate(partial(by_padded_size, LARGE_SECONDS), LARGE_SHARES, wait)
        speedup = run.per_second / full_rate
        print(
            f"  {name}: {speedup:.2f}x, of {speedup * run.over_full_batches:.2f}x in full batches; "
            f"p99 {run.p99_seconds * 1000:.0f} ms"
        )


if __name__ == "__main__":
    run_program(lambda: typer.run(merging))
