"""The rows of `--bench`. A step's lines only ever grow, so each can be printed as it comes."""

from collections.abc import Iterator

from dfbnet.engines.terminal import printable
from dfbnet.export.doctor.report import (
    Benchmark,
    CostTable,
    DecodeTiming,
    JobTiming,
    OptimizeRun,
    Section,
    Served,
    ServerTiming,
    Setup,
    StepResult,
)
from dfbnet.export.doctor.step_names import Step
from dfbnet.export.optimizer.throughput import throughput_facts

TITLES = {
    Step.COSTS: "each network by itself",
    Step.CASCADE: "a cascade against its full model, from decoded pixels",
    Step.DECODING: "from a JPEG to the model's pixels",
    Step.JOB: "from JPEGs to answers in a batch job",
    Step.SERVER: "the server under load, against --main-only",
    Step.OPTIMIZE: "a short run, stage by stage",
}
_NOT_ACCURACY = "This shows time, and says nothing of accuracy."
_BUSY_CLIENT = 0.85


def section_lines(section: Section) -> Iterator[str]:
    for item in section if isinstance(section, tuple) else [section]:
        yield from (f"  {printable(line)}" for line in _lines(item))


def ending_line(result: StepResult) -> str:
    word = {"ok": "Done", "partial": "Stopped", "skipped": "Skipped", "failed": "FAILED"}
    reason = f": {printable(result.reason)}" if result.reason else ""
    return f"  {word[result.verdict]} ({result.seconds:.0f} s){reason}"


def _lines(
    item: CostTable | Benchmark | DecodeTiming | JobTiming | ServerTiming | OptimizeRun,
) -> Iterator[str]:
    match item:
        case CostTable():
            return _cost_lines(item)
        case Benchmark():
            return _cascade_lines(item)
        case DecodeTiming():
            return _decoding_lines(item)
        case JobTiming():
            return _job_lines(item)
        case ServerTiming():
            return _server_lines(item)
        case OptimizeRun():
            return _optimize_lines(item)


def _setup_lines(setup: Setup) -> Iterator[str]:
    weights = ", with random weights" * (setup.weights == "random")
    yield f"{setup.model}{weights}; {setup.backend}, {setup.precision}; {setup.photos}"
    early = f"{1 - setup.exit_ratios[-1]:.0%}"
    if setup.is_imposed:
        yield f"The thresholds are set so that {early} leave early. {_NOT_ACCURACY}"
    else:
        yield f"At the bundle's own thresholds, {early} leave early."


def _cost_lines(costs: CostTable) -> Iterator[str]:
    yield f"With {costs.backend}"
    yield f"{'network':26}{'pixels':>7}{'precision':>11}{'batch':>7}{'ms':>10}{'images/s':>10}"
    for row in costs.networks:
        yield (
            f"{row.network:26}{row.size:7}{'int8' if row.int8 else costs.precision:>11}"
            f"{row.batch:7}{row.ms:10.4f}{1000 / row.ms:10,.0f}"
        )


def _cascade_lines(benchmark: Benchmark) -> Iterator[str]:
    yield from _setup_lines(benchmark.setup)
    if benchmark.cuda_graphs:
        yield "Every launch is a CUDA graph."
    names = ("cascade ms", "full model ms", "speed-up", "over int8", "device busy")
    yield f"{'batch':16}" + "".join(f"{name:>14}" for name in names)
    for timing in benchmark.timings:
        load = str(timing.batch) + ", full queue" * timing.full_queue
        over_int8 = f"{timing.speedup_over_int8:.2f}x" if timing.speedup_over_int8 else "-"
        yield (
            f"{load:16}{timing.ms:14.4f}{timing.main_ms:14.4f}{timing.speedup:13.2f}x"
            f"{over_int8:>14}{timing.device_busy:14.0%}"
        ) + "  (the machine was too busy to tell)" * (not timing.is_steady)


def _decoding_lines(row: DecodeTiming) -> Iterator[str]:
    if row.gpu_obstacle:
        yield f"The GPU's decoder is skipped: {row.gpu_obstacle}"
    names = ("kB", "ms, 1 core", f"/s, {row.cores} cores", "/s, GPU", "GPU takes", "levels off")
    yield f"{'images':32}" + "".join(f"{name:>13}" for name in names)
    cells = [f"{row.mean_bytes / 1000:,.0f}", f"{row.one_core_ms:.2f}"]
    cells.append(f"{row.cpu_per_second:,.0f}")
    if row.gpu_per_second:
        cells += (f"{row.gpu_per_second:,.0f}", f"{row.gpu_share:.0%}", str(row.gpu_distance))
    yield f"{row.photos:32}" + "".join(f"{cell:>13}" for cell in [*cells, "-", "-", "-"][:6])


def _job_lines(job: JobTiming) -> Iterator[str]:
    yield from _setup_lines(job.setup)
    for heading, fact in throughput_facts(job.end_to_end).items():
        yield f"--decode-on {job.decode_on:6}{heading:13}{fact}"


def _server_lines(timing: ServerTiming) -> Iterator[str]:
    def figures(served: Served) -> str:
        refused = f", {served.refused} refused" * bool(served.refused)
        latency = f"median {served.median_ms:.0f} ms, p99 {served.p99_ms:.0f} ms"
        return f"{served.per_second:,.1f} answers a second ({latency}{refused})"

    yield from _setup_lines(timing.setup)
    yield f"{timing.connections} connections, from a client on the same cores"
    yield (
        f"After round {timing.rounds}: {timing.speedup:.2f}x, {figures(timing.cascade)} "
        f"against {figures(timing.full_model)}"
    )
    if timing.cascade.client_busy > _BUSY_CLIENT:
        yield "The client's one core was the limit, so the server may do more."


def _optimize_lines(run: OptimizeRun) -> Iterator[str]:
    yield f"{run.model}; {run.backend}; {run.photos}"
    yield f"Its branches start from random weights. {_NOT_ACCURACY}"
    for stage, seconds in run.stage_seconds.items():
        yield f"{stage:24}{seconds:6.1f} s"
    if run.exits:
        end_to_end = run.end_to_end_speedup and f", and {run.end_to_end_speedup:.2f}x end to end"
        yield f"{run.speedup:.2f}x{end_to_end or ''}, with {'; '.join(run.exits)}"
    elif run.obstacle:
        yield f"No exits: {run.obstacle}"
