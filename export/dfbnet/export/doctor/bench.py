"""`doctor --bench`: short steps, whose rows are printed and saved as they come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TypeAlias

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.child_process import ChildError
from dfbnet.engines.sources.listing import SourceName, find_sources
from dfbnet.export.doctor import text
from dfbnet.export.doctor.bench_text import TITLES, ending_line, section_lines
from dfbnet.export.doctor.examination import examine
from dfbnet.export.doctor.isolation import TaskSkippedError, TaskTimeoutError, streamed
from dfbnet.export.doctor.report import Report, Section, StepResult, StepVerdict
from dfbnet.export.doctor.results_file import ResultsFile, read_results
from dfbnet.export.doctor.step_names import Step
from dfbnet.export.doctor.steps.context import StepContext, run_step
from dfbnet.export.staging import copy_bundle

Show: TypeAlias = Callable[[str], None]

STEP_SECONDS = 120.0


@dataclass(frozen=True)
class BenchRequest:
    bundle: Path | None
    data: SourceName | None
    # If empty, every step runs, and then the checks.
    only: Sequence[Step]
    backend: str
    device: DeviceChoice
    out: Path


def run_bench(request: BenchRequest, scratch: Path, show: Show) -> tuple[Report, tuple[str, ...]]:
    """Everything that the results file now holds, and the problems of this run alone."""
    earlier = read_results(request.out)
    # A copy, since loading the user's bundle would add engines and a lock to it.
    bundle = request.bundle and copy_bundle(Bundle.open(request.bundle), scratch / "bundle").folder
    if request.data:
        find_sources(request.data)
    machine = examine(request.device, scratch, precisions=())
    show("\n".join(text.machine_lines(machine)))
    # A GPU that was asked for by number is never swapped for the CPU.
    if request.device not in (None, machine.device):
        show("\n".join(text.problem_lines(machine.problems)))
        return machine, machine.problems

    results = ResultsFile(request.out, machine, earlier)
    steps = [*dict.fromkeys(request.only or Step)]
    for step in steps:
        show(f"\n{step}: {TITLES[step]}, on {text.device_name(machine)}")
        (folder := scratch / step).mkdir()
        deadline = monotonic() + STEP_SECONDS
        given = bundle, request.data, request.backend, machine.device
        _run(step, StepContext(*given, folder, deadline), results, show)
    if not request.only:
        results.record_checks(checked := examine(request.device, scratch, seconds=STEP_SECONDS))
        show("\n".join(text.agreement_lines(checked)))
    problems = results.problems(steps, with_checks=not request.only)
    show("\n".join([*text.problem_lines(problems), f"The results are in {request.out}"]))
    return results.report, problems


def _run(step: Step, context: StepContext, results: ResultsFile, show: Show) -> None:
    started, shown = monotonic(), list[str]()
    latest: Section | None = None

    def record(verdict: StepVerdict, reason: str | None) -> StepResult:
        seconds = round(monotonic() - started, 1)
        result = StepResult(verdict=verdict, reason=reason, seconds=seconds)
        results.record(step, result, latest)
        return result

    def receive(section: Section) -> None:
        nonlocal latest
        latest = section
        # This stays in the file if the command is killed.
        record("partial", "it did not run to its end")
        for line in section_lines(section):
            if line not in shown:
                shown.append(line)
                show(line)

    try:
        streamed(partial(run_step, step, context), receive, context.seconds_left())
        result = record("ok", None)
    except (TaskTimeoutError, TaskSkippedError) as error:
        result = record("partial" if latest else "skipped", str(error))
    except ChildError as error:
        result = record("failed", str(error))
    show(ending_line(result))
