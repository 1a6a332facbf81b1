"""The cascade against the main stream alone, in turns, from decoded pixels to answer."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.export.doctor.report import Timing

BATCHES = (1, 8, 32)
# Of each load, for both arms together.
_SECONDS = 1.0
# Images in a turn. A CPU would take minutes for the first number.
_TURN_ON_GPU, _TURN_ON_CPU = 512, 32
_TURN_AT_BATCH_1 = 100
_REPEATS = 10


@dataclass(frozen=True)
class Traffic:
    pixels: list[Pixels]
    thresholds: list[Thresholds]


def time_bundle(
    bundle: Path, backend: str, device: DeviceChoice, exit_ratios: Sequence[float]
) -> tuple[list[Timing], bool]:
    """The timings, and whether every launch was a CUDA graph."""
    cascade = Model.load(bundle, backend=backend, device=device)
    with closing(cascade.chain), closing((main := cascade.load_main_stream()).chain):
        devices = [model.chain.workspace.device for model in (cascade, main)]
        graphs = all(isinstance(d, CudaDevice) and d.recorder.recorded_all for d in devices)
        turn = _TURN_ON_CPU if device == "cpu" else _TURN_ON_GPU
        timings = []
        for batch in BATCHES:
            count = min(turn, _TURN_AT_BATCH_1) if batch == 1 else turn
            timings.append(race(cascade, main, impose(cascade, exit_ratios, count), batch))
        if device != "cpu":
            timings.append(race(cascade, main, impose(cascade, exit_ratios, turn), turn))
    return timings, graphs


def imposed_exits(exit_ratios: Sequence[float], count: int) -> list[int]:
    """An exit, from 0, for each image: in these ratios, and in a fixed random order."""
    exits = np.searchsorted(np.cumsum(exit_ratios), (np.arange(count) + 0.5) / count)
    return list(np.random.default_rng(0).permutation(exits).tolist())


def impose(model: Model, exit_ratios: Sequence[float], count: int) -> Traffic:
    probes = Probes.read(model.bundle).pixels
    # Copies, or the host would stage all of them from its fastest cache.
    pixels = [probes[index % len(probes)].copy() for index in range(count)]
    exits = imposed_exits(exit_ratios, count)
    return Traffic(pixels, [leaving_at(index, len(exit_ratios)) for index in exits])


def race(cascade: Model, main: Model, traffic: Traffic, at_once: int) -> Timing:
    """`at_once` images are submitted together, and the next only when all are answered."""
    workspace = cascade.chain.workspace
    to_the_end = Traffic(traffic.pixels, [main.resolve(None)] * len(traffic.pixels))
    launches, busy = _launches(workspace), sum(workspace.busy_seconds)
    seconds = main_seconds = images = 0.0
    while not images or seconds + main_seconds < _SECONDS:
        seconds += _answer(cascade, traffic, at_once)
        main_seconds += _answer(main, to_the_end, at_once)
        images += len(traffic.pixels)
    if workspace.device.gpu is None:
        in_segments = sum(workspace.busy_seconds) - busy
    else:
        # A GPU works while the host does, so its launches are timed again, with nothing between.
        in_segments = _replay_seconds(workspace, _launches(workspace) - launches)
    return Timing(
        batch=min(at_once, workspace.max_batch),
        full_queue=at_once > max(BATCHES),
        ms=1000 * seconds / images,
        main_ms=1000 * main_seconds / images,
        segments_ms=1000 * in_segments / images,
    )


def _answer(model: Model, traffic: Traffic, at_once: int) -> float:
    started = perf_counter()
    for start in range(0, len(traffic.pixels), at_once):
        part = slice(start, start + at_once)
        for row in model.chain.complete(traffic.pixels[part], traffic.thresholds[part]):
            model.predict(row)
    return perf_counter() - started


def _launches(workspace: Workspace) -> Counter[tuple[int, int]]:
    """So far, by segment and bucket."""
    counts = Counter[tuple[int, int]]()
    for segment, by_size in enumerate(workspace.launches_by_size):
        for size, count in enumerate(by_size):
            counts[segment, next(b for b in workspace.buckets if b >= size)] += count
    return counts


def _replay_seconds(workspace: Workspace, launches: Counter[tuple[int, int]]) -> float:
    with workspace.device:
        return sum(
            count * median(workspace.time_launch(segment, bucket, _REPEATS) for _ in range(3))
            for (segment, bucket), count in launches.items()
        )
