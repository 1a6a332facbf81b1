"""The report as plain text, to paste into a bug report."""

from collections.abc import Iterator, Sequence

from dfbnet.engines.terminal import printable
from dfbnet.export.doctor.report import Agreement, Report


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
        for backend, reason in report.backend_obstacles.items():
            yield f"  {backend:12}{printable(reason) if reason else 'can use it'}"
    else:
        if report.nvidia_driver:
            yield f"Driver {report.nvidia_driver}"
        yield f"No GPU can be used: {printable(report.gpu_obstacle or '')}"


def _agreement_line(check: Agreement) -> str:
    verdict = "FAILED" if check.verdict == "failed" else check.verdict
    detail = check.reason or f"{check.difference:.1e} from PyTorch ({check.tolerance:g} allowed)"
    return f"{check.backend:13}{check.precision:20}{verdict:9}{printable(detail)}"


def agreement_lines(report: Report) -> Iterator[str]:
    if report.agreement:
        yield f"\nProbabilities on {device_name(report)}, against PyTorch's in fp32 on the CPU:"
        yield from map(_agreement_line, report.agreement)


def device_name(report: Report) -> str:
    return "the CPU" if report.device == "cpu" else f"GPU {report.device}"


def problem_lines(problems: Sequence[str]) -> Iterator[str]:
    yield ""
    yield from (f"Problem: {printable(problem)}" for problem in problems)
    if not problems:
        yield "No problems found."


def report_lines(report: Report) -> Iterator[str]:
    yield from machine_lines(report)
    yield from agreement_lines(report)
    yield from problem_lines(report.problems)
