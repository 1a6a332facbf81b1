"""The report as plain text, to paste into a bug report."""

from collections.abc import Iterator

from dfbnet.engines.terminal import printable
from dfbnet.export.doctor.report import Agreement, Benchmark, CostTable, Report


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
    if report.costs:
        yield from _cost_lines(report.costs)
    yield ""
    yield from (f"Problem: {printable(problem)}" for problem in report.problems)
    if not report.problems:
        yield "No problems found."


def _benchmark_lines(benchmark: Benchmark) -> Iterator[str]:
    how = f"{benchmark.backend}, {benchmark.precision}" + ", CUDA graphs" * benchmark.cuda_graphs
    yield f"\n{benchmark.network} on {benchmark.job}, with {how}"
    exits = zip((*benchmark.branches, "the model"), benchmark.imposed_exit_ratios, strict=True)
    yield "  " + "; ".join(f"{name}: {share:.0%}" for name, share in exits)
    if benchmark.verdict != "ok":
        yield _why_not(benchmark)
        return
    names = ("cascade", "model", "speed-up", "over int8", "device busy")
    yield f"  {'batch':16}" + "".join(f"{name:>13}" for name in names)
    for timing in benchmark.timings:
        load = str(timing.batch) + ", full queue" * timing.full_queue
        over_int8 = f"{timing.speedup_over_int8:.2f}x" if timing.speedup_over_int8 else "-"
        yield (
            f"  {load:16}{timing.ms:13.4f}{timing.main_ms:13.4f}{timing.speedup:12.2f}x"
            f"{over_int8:>13}{timing.device_busy:13.0%}"
        ) + "  (the machine was too busy to tell)" * (not timing.is_steady)


def _cost_lines(costs: CostTable) -> Iterator[str]:
    yield f"\nEach network by itself, with {costs.backend}"
    if costs.verdict != "ok":
        yield _why_not(costs)
        return
    yield f"  {'network':26}{'pixels':>7}{'precision':>11}{'batch':>7}{'ms':>10}{'images/s':>10}"
    for row in costs.networks:
        yield (
            f"  {row.network:26}{row.size:7}{'int8' if row.int8 else costs.precision:>11}"
            f"{row.batch:7}{row.ms:10.4f}{1000 / row.ms:10,.0f}"
        )
    if costs.reason:
        yield _why_not(costs)


def _why_not(result: Benchmark | CostTable) -> str:
    verdict = "FAILED" if result.verdict == "failed" else "Skipped"
    return f"  {verdict}: {printable(result.reason or '')}"
