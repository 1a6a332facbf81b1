"""A cascade against its full model, from decoded pixels to answers."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.evaluation.full_queue import mixed_exits, time_full_queue
from dfbnet.engines.evaluation.timing import QUICK, Load, time_interleaved
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.export.doctor import workloads
from dfbnet.export.doctor.report import Benchmark, Timing
from dfbnet.export.doctor.steps.context import Publish, StepContext
from dfbnet.export.doctor.steps.subject import Subject, open_subject
from dfbnet.export.target import ServingTarget

_REPEATS = 10
# To quantise the full model, build it, and time all three.
_INT8_SECONDS = 50


def run(context: StepContext, publish: Publish) -> None:
    context.on_best_backend(partial(_measure, context, publish))


def _measure(context: StepContext, publish: Publish, target: ServingTarget) -> None:
    with ExitStack() as stack:
        subject = open_subject(context, target)
        model, setup = subject.model, subject.setup
        cascade = stack.enter_context(model).chain.workspace
        full = stack.enter_context(model.load_full_model()).chain.workspace
        # The full queue first, which is what a GPU is for.
        batches = sorted({1, 1 if model.gpu is None else cascade.max_batch}, reverse=True)
        timings: dict[int, Timing] = {}

        def time_against(baselines: Sequence[Workspace]) -> None:
            for batch in batches:
                timings[batch] = _time(subject, baselines, batch)
                devices = (item.device for item in (cascade, *baselines))
                benchmark = Benchmark(
                    job=setup.photos,
                    network=model.bundle.manifest.name,
                    weights=setup.weights,
                    branches=() if context.bundle else (str(workloads.BRANCH),),
                    imposed_exit_ratios=setup.exit_ratios,
                    backend=setup.backend,
                    precision=setup.precision,
                    verdict="ok",
                    cuda_graphs=all(
                        isinstance(item, CudaDevice) and item.recorder.recorded_all
                        for item in devices
                    ),
                    timings=tuple(timings[size] for size in sorted(timings)),
                    setup=setup,
                )
                publish((benchmark,))

        time_against([full])
        if not (context.bundle or target.no_int8_reason):
            context.require_seconds(_INT8_SECONDS, "the full model in int8; run this step again")
            time_against([_open_in_int8(stack, context, target, subject, sorted(batches)), full])


def _open_in_int8(
    stack: ExitStack,
    context: StepContext,
    target: ServingTarget,
    subject: Subject,
    buckets: Sequence[int],
) -> Workspace:
    from dfbnet.export.doctor.networks import full_model_graph
    from dfbnet.export.trial_graphs import TrialGraphs
    from dfbnet.models.checkpoint import Checkpoint

    bundle, graphs = subject.model.bundle, TrialGraphs(target, context.scratch)
    checkpoint = Checkpoint.load(bundle.path(bundle.manifest.checkpoint))
    graph = full_model_graph(graphs, checkpoint, int8=True)
    return stack.enter_context(graphs.opened([graph], buckets))


def _time(subject: Subject, baselines: Sequence[Workspace], batch: int) -> Timing:
    chain = subject.model.chain
    cascade = chain.workspace
    exits = mixed_exits(subject.setup.exit_ratios, batch, on_cpu=cascade.device.gpu is None)
    cascade.reset_counts()
    times = time_full_queue(chain.task, cascade, exits, baselines, subject.pixels, batch)
    ms, *int8_ms, main_ms = times.ms
    images = cascade.rows_run(0)
    return Timing(
        batch=batch,
        full_queue=batch > 1,
        ms=ms,
        main_ms=main_ms,
        int8_ms=next(iter(int8_ms), None),
        segments_ms=_ms_in_segments(cascade, ms / times.mean_ms[0]) / images,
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
    times = time_interleaved(workspace.device, [load for load, _ in launches], effort=QUICK)
    return sum(ms * count for ms, (_, count) in zip(times.ms, launches, strict=True))
