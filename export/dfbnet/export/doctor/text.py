"""The report as plain text, to paste into a bug report."""

from collections.abc import Iterator

from dfbnet.engines.terminal import printable
from dfbnet.export.doctor.report import Agreement, Benchmark, Report


def machine_lines(report: Report) -> Iterator[str]:
    yield f"Python {report.python} on {report.platform}"
    versions = report.versions.items()
    yield "Installed: " + ", ".join(f"{name} {version}" for name, version in versions if version)
    yield "Not installed: " + ", ".join(name for name, version in versions if not version)
    if gpu := report.gpu:
        yield (
            f"GPU {gpu.index}: {gpu.name}, compute capability {gpu.compute_capability}, "
            f"{gpu.free_memory_mib:,} MiB free"
        )
        driver = report.nvidia_driver or "of unknown version"
        yield f"Driver {driver}, for CUDA up to {gpu.cuda}, through {gpu.driver_library}"
        for backend, obstacle in report.backend_obstacles.items():
            yield f"  {backend:12}{printable(obstacle) if obstacle else 'can use it'}"
    else:
        if report.nvidia_driver:
            yield f"Driver {report.nvidia_driver}"
        yield f"No GPU can be used: {printable(report.gpu_obstacle or '')}"


def agreement_line(check: Agreement) -> str:
    verdict = "FAILED" if check.verdict == "failed" else check.verdict
    grounds = check.reason or f"{check.difference:.1e} from PyTorch ({check.tolerance:g} allowed)"
    return f"{check.backend:13}{check.precision:20}{verdict:9}{printable(grounds)}"


def report_lines(report: Report) -> Iterator[str]:
    yield from machine_lines(report)
    where = "the CPU" if report.device == "cpu" else f"GPU {report.device}"
    if report.agreement:
        yield f"\nProbabilities on {where}, against PyTorch's in fp32 on the CPU:"
        yield from map(agreement_line, report.agreement)
    if report.benchmarks:
        yield f"\nMilliseconds per image on {where}. The exit ratios are imposed, not measured."
        for benchmark in report.benchmarks:
            yield from _benchmark_lines(benchmark)
    yield ""
    yield from (f"Problem: {printable(problem)}" for problem in report.problems)
    if not report.problems:
        yield "No problems found."


def _benchmark_lines(benchmark: Benchmark) -> Iterator[str]:
    ratios = "/".join(f"{100 * ratio:.0f}" for ratio in benchmark.imposed_exit_ratios)
    how = f"{benchmark.backend}, {benchmark.precision}" + ", CUDA graphs" * benchmark.cuda_graphs
    yield f"\n{benchmark.network} ({benchmark.weights} weights, exits {ratios}%) with {how}"
    if benchmark.reason:
        yield f"  FAILED: {printable(benchmark.reason)}"
        return
    yield f"  {'batch':16}{'cascade':>9}{'main stream':>13}{'speed-up':>10}{'device busy':>13}"
    for timing in benchmark.timings:
        load = str(timing.batch) + ", full queue" * timing.full_queue
        yield (
            f"  {load:16}{timing.ms:9.4f}{timing.main_ms:13.4f}"
            f"{timing.speedup:9.2f}x{timing.device_busy:13.0%}"
        )
