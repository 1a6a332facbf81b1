"""Each network's launches alone, as the search of `optimize` times its candidates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from dfbnet.engines.child_process import ChildProcess
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.evaluation.timing import Effort, Load, time_interleaved
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.export.doctor import workloads
from dfbnet.export.doctor.isolation import processes_at_once
from dfbnet.export.doctor.report import CostTable, NetworkCost
from dfbnet.export.doctor.steps.context import Publish, StepContext
from dfbnet.export.doctor.workloads import Network
from dfbnet.export.target import ServingTarget

if TYPE_CHECKING:
    from dfbnet.export.trial_graphs import TrialGraph

_EFFORT = Effort(seconds=0.75, rounds=3)
_LAUNCHES_ON_GPU = 10


def run(context: StepContext, publish: Publish) -> None:
    def measure(target: ServingTarget) -> None:
        if context.bundle:
            publish(_of_a_bundle(context.bundle, target))
            return
        table = CostTable(backend=target.backend, precision=target.precision, verdict="ok")
        for row in _of_the_candidates(context, target):
            publish(table := table.model_copy(update={"networks": (*table.networks, row)}))

    context.on_best_backend(measure)


def _of_a_bundle(folder: Path, target: ServingTarget) -> CostTable:
    with ExitStack() as stack:
        model = Model.load(folder, backend=target.backend, device=target.device)
        cascade = stack.enter_context(model).chain
        full = stack.enter_context(model.load_full_model()).chain
        manifest = model.bundle.manifest
        batch, segments = min(target.batch_size, manifest.max_batch), range(manifest.exits)
        loads = [_launches(cascade.workspace, segment, batch) for segment in segments]
        loads.append(_launches(full.workspace, 0, batch))
        times = time_interleaved(full.workspace.device, loads)
    names = [*(f"segment {segment + 1}" for segment in segments), manifest.name]
    size, graphs = manifest.preprocessing.size, (*manifest.segments, manifest.main_stream)
    rows = (
        NetworkCost(network=name, size=size, int8=bool(graph.cpu_file), batch=batch, ms=ms)
        for name, graph, ms in zip(names, graphs, times.ms, strict=True)
    )
    precision = manifest.full_model_precision
    return CostTable(backend=model.backend, precision=precision, verdict="ok", networks=(*rows,))


def _of_the_candidates(context: StepContext, target: ServingTarget) -> Iterator[NetworkCost]:
    """Each network is interleaved with the first, so that rows timed at different times compare."""
    from dfbnet.export.trial_graphs import TrialGraphs
    from dfbnet.models.synthetic import synthetic_pixels

    networks = [item for item in workloads.CANDIDATES if not (item.int8 and target.no_int8_reason)]
    graphs, batch = TrialGraphs(target, context.scratch), target.batch_size
    pixels = list(synthetic_pixels(8, workloads.PREPROCESSING).numpy())
    baseline: list[Load] = []
    with ExitStack() as kept:
        for network, graph in _prepared(context, target, networks, kept):
            with ExitStack() as stack:
                workspace = (stack if baseline else kept).enter_context(
                    graphs.opened([graph], [batch])
                )
                _fill(workspace, pixels, batch)
                loads = [_launches(workspace, 0, batch), *baseline]
                times = time_interleaved(workspace.device, loads, effort=_EFFORT).ms
            if not baseline:
                baseline, baseline_ms = loads, times[0]
            ms = baseline_ms * times[0] / times[-1]
            yield NetworkCost(
                network=network.name, size=network.size, int8=network.int8, batch=batch, ms=ms
            )


def _prepared(
    context: StepContext, target: ServingTarget, networks: Sequence[Network], stack: ExitStack
) -> Iterator[tuple[Network, "TrialGraph"]]:
    """Tracing takes far longer than timing, so it uses every core, and pauses for the timing."""
    from dfbnet.export.doctor.networks import full_model_graph
    from dfbnet.export.trial_graphs import TrialGraphs
    from dfbnet.models.checkpoint import Checkpoint

    at_once = processes_at_once()
    export = partial(_export, target, context.scratch, usable_cores() // at_once)
    children = [
        stack.enter_context(ChildProcess(_export_each, arguments=[export], single_threaded=False))
        for _ in range(at_once if at_once > 1 else 0)
    ]
    seconds = 0.0
    for first in range(0, len(networks), at_once):
        context.require_seconds(seconds, f"the last {len(networks) - first} networks")
        started, some = monotonic(), networks[first : first + at_once]
        for child, network in zip(children, some, strict=False):
            child.link.send(network)
        made = [child.receive() for child in children[: len(some)]] or [*map(export, some)]
        for network, item in zip(some, made, strict=True):
            if isinstance(item, Path):
                graphs = TrialGraphs(target, context.scratch)
                yield network, full_model_graph(graphs, Checkpoint.load(item), network.int8)
                item.unlink()
            else:
                yield network, item
        # The first round also waits for the children's imports.
        seconds = (monotonic() - started) / (1 if first else 2)


def _export_each(link: Connection, export: Callable[[Network], object]) -> None:
    """One child serves many exports, since importing PyTorch takes seconds."""
    while network := link.recv():
        try:
            link.send(export(network))
        except Exception as error:  # With its class, by which a failing back end is skipped.
            link.send(error)


def _export(
    target: ServingTarget, folder: Path, threads: int, network: Network
) -> "TrialGraph | Path":
    """The `torch` back end's modules cannot leave their process, so that returns a checkpoint."""
    import torch

    from dfbnet.export.doctor.networks import full_model_graph, random_checkpoint
    from dfbnet.export.trial_graphs import TrialGraphs

    torch.set_num_threads(threads)
    checkpoint = random_checkpoint(network)
    if target.backend != "torch":
        return full_model_graph(TrialGraphs(target, folder), checkpoint, network.int8)
    checkpoint.save(path := folder / f"{network}.safetensors")
    return path


def _fill(workspace: Workspace, pixels: Sequence[Pixels], batch: int) -> None:
    """Fills the buffers with images, since a replay runs on whatever is in them."""
    Load.through(Chain(workspace, ONE_LABEL), pixels, [0] * batch, batch).run()


def _launches(workspace: Workspace, segment: int, batch: int) -> Load:
    repeats = 1 if workspace.device.gpu is None else _LAUNCHES_ON_GPU
    return Load(partial(workspace.replay, segment, batch, repeats), batch * repeats)
