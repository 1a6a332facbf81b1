"""What `--bench` times. Each function runs in a process of its own, and imports torch there."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, TypeAlias

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.evaluation.full_queue import mixed_exits, time_full_queue
from dfbnet.engines.evaluation.timing import QUICK, Load, time_in_turns
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.task import ONE_LABEL
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.export.doctor.parts import Part, baselines_of, segments_of
from dfbnet.export.doctor.report import NetworkCost, Timing
from dfbnet.export.doctor.workloads import Network, Workload
from dfbnet.export.target import ServingTarget

if TYPE_CHECKING:
    from dfbnet.export.trial_graphs import TrialGraph

# The parts that were exported ahead. Any other is made when it is needed.
ExportedParts: TypeAlias = Mapping[Part, "TrialGraph"]

_REPEATS = 10


def export_part(target: ServingTarget, folder: Path, part: Part) -> "TrialGraph":
    from dfbnet.export.doctor.networks import prepare_part
    from dfbnet.export.trial_graphs import TrialGraphs

    return prepare_part(TrialGraphs(target, folder), part)


def time_workload(
    target: ServingTarget, folder: Path, exported: ExportedParts, workload: Workload
) -> tuple[list[Timing], bool]:
    """The timings, and whether every launch was a CUDA graph."""
    batches = sorted({1, target.batch_size})
    baselines = baselines_of(workload, int8=target.int8_obstacle is None)
    with ExitStack() as stack:
        rows = [segments_of(workload), *([part] for part in baselines)]
        opened = _open(stack, target, folder, exported, rows, batches)
        cascade, *others = opened
        timings = [_race(cascade, others, workload.exit_ratios, batch) for batch in batches]
        devices = (workspace.device for workspace in opened)
        return timings, all(isinstance(d, CudaDevice) and d.recorder.recorded_all for d in devices)


def time_networks(
    target: ServingTarget,
    folder: Path,
    exported: ExportedParts,
    networks: Sequence[Network],
    last_start: float,
) -> list[NetworkCost]:
    """Launches alone, as the search of `optimize` times its candidates.

    Those that would be built after `last_start`, by `monotonic`, are left out.
    """
    batch = target.batch_size
    with ExitStack() as stack:
        opened: list[Workspace] = []
        for network in networks:
            opened += _open(stack, target, folder, exported, [[Part(network)]], [batch])
            if monotonic() > last_start:
                break
        repeats = 1 if target.gpu is None else _REPEATS
        loads = [Load(partial(item.replay, 0, batch, repeats), batch * repeats) for item in opened]
        times = time_in_turns(opened[0].device, loads)
    return [
        NetworkCost(network=network.name, size=network.size, int8=network.int8, batch=batch, ms=ms)
        for network, ms in zip(networks, times.ms, strict=False)
    ]


def _open(
    stack: ExitStack,
    target: ServingTarget,
    folder: Path,
    exported: ExportedParts,
    rows: Sequence[Sequence[Part]],
    buckets: Sequence[int],
) -> list[Workspace]:
    """A chain for each row, which has run every launch once, as probes would have made it."""
    from dfbnet.export.trial_graphs import TrialGraphs

    opened = []
    for row in rows:
        graphs = [exported.get(part) or export_part(target, folder, part) for part in row]
        opened.append(stack.enter_context(TrialGraphs(target, folder).opened(graphs, buckets)))
        for bucket in buckets:
            Load.through(
                Chain(opened[-1], ONE_LABEL), _photos(), [len(row) - 1] * bucket, bucket
            ).run()
    return opened


def _photos() -> list[Pixels]:
    from dfbnet.export.doctor.networks import PHOTO
    from dfbnet.models.synthetic import synthetic_pixels

    return list(synthetic_pixels(8, PHOTO).numpy())


def _race(
    cascade: Workspace, baselines: Sequence[Workspace], exit_ratios: Sequence[float], batch: int
) -> Timing:
    exits = mixed_exits(exit_ratios, batch, on_cpu=cascade.device.gpu is None)
    cascade.reset_counts()
    times = time_full_queue(ONE_LABEL, cascade, exits, baselines, _photos(), batch)
    ms, *int8_ms, main_ms = times.ms
    return Timing(
        batch=batch,
        full_queue=batch > 1,
        ms=ms,
        main_ms=main_ms,
        int8_ms=next(iter(int8_ms), None),
        segments_ms=_ms_in_segments(cascade, ms / times.mean_ms[0]) / cascade.rows_run(0),
        is_steady=times.is_steady,
    )


def _ms_in_segments(workspace: Workspace, typical_over_mean: float) -> float:
    if workspace.device.gpu is None:
        # This total is over all the rounds, and the cascade's time is a typical round's.
        return typical_over_mean * 1000 * sum(workspace.busy_seconds)
    # A GPU works while the host does, so its launches are timed again, with nothing between.
    launches = [
        (Load(partial(workspace.replay, segment, size, _REPEATS), _REPEATS), count)
        for segment, by_size in enumerate(workspace.launches_by_size)
        for size, count in enumerate(by_size)
        if count
    ]
    times = time_in_turns(workspace.device, [load for load, _ in launches], effort=QUICK)
    return sum(ms * count for ms, (_, count) in zip(times.ms, launches, strict=True))
