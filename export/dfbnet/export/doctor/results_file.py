"""The JSON file of `--bench`. It is replaced atomically, and a later run adds to it."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from dfbnet.engines.bundle.files import require_writable, write_atomically
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.validation import first_problem
from dfbnet.export.doctor.report import Benchmark, CostTable, Report, Section, StepResult
from dfbnet.export.doctor.step_names import Step

_FIELDS = {step: step.value for step in Step} | {Step.CASCADE: "benchmarks"}
_FIX = "choose another file with --out, or remove it"


def read_results(path: Path) -> Report | None:
    """None if there are no results yet. Raises for a file that must not be replaced."""
    require_writable(path)
    if not path.exists():
        return None
    try:
        is_ours = path.is_file() and json.loads(path.read_bytes())["format"] == "dfbnet-doctor"
    except (ValueError, KeyError, TypeError):
        is_ours = False
    if not is_ours:
        raise DfbnetError(f"{path} is not from `dfbnet doctor --bench`; {_FIX}")
    try:
        return Report.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise DfbnetError(f"{path} cannot be read ({first_problem(error)}); {_FIX}") from None


class ResultsFile:
    def __init__(self, path: Path, machine: Report, earlier: Report | None) -> None:
        self._path, self.report = path, machine
        self._machine_problems = machine.problems
        if earlier:
            if (theirs := _hardware(earlier)) != (ours := _hardware(machine)):
                raise DfbnetError(f"{path} has results for {theirs}, not {ours}; {_FIX}")
            kept = ("agreement", "steps", *_FIELDS.values())
            self.report = machine.model_copy(update={key: getattr(earlier, key) for key in kept})
        self._save()

    def record(self, step: Step, result: StepResult, section: Section | None) -> None:
        """Replaces everything that the file had for this step."""
        field = _FIELDS[step]
        value = _with_verdict(section, result) if section else Report.model_fields[field].default
        self._save(**{field: value, "steps": self.report.steps | {step: result}})

    def record_checks(self, checked: Report) -> None:
        self._save(agreement=checked.agreement)

    def problems(self, steps: Sequence[Step], with_checks: bool) -> tuple[str, ...]:
        checks = self.report.agreement if with_checks else ()
        failed = (step for step in steps if self.report.steps[step].verdict == "failed")
        return (
            *self._machine_problems,
            *filter(None, (check.problem for check in checks)),
            *(f"the step {step} failed" for step in failed),
        )

    def _save(self, **changes: object) -> None:
        self.report = self.report.model_copy(update=changes)
        problems = self.problems([*self.report.steps], with_checks=True)
        self.report = self.report.model_copy(update={"problems": problems})
        write_atomically(self._path, f"{self.report.model_dump_json(indent=2)}\n".encode())


def _hardware(report: Report) -> str:
    return report.gpu.name if report.gpu and report.device != "cpu" else "the CPU"


def _with_verdict(section: object, result: StepResult) -> object:
    """`CostTable` and `Benchmark` have their own verdict, which is "ok" with any usable rows."""
    if isinstance(section, tuple):
        return tuple(_with_verdict(item, result) for item in section)
    if not isinstance(section, CostTable | Benchmark):
        return section
    rows = section.networks if isinstance(section, CostTable) else section.timings
    verdict = "failed" if result.verdict == "failed" else "ok" if rows else "skipped"
    return section.model_copy(update={"verdict": verdict, "reason": result.reason})
