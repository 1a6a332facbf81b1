"""Runs the checks. If one crashes or hangs, the others keep their results."""

import logging
import math
import platform
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from dfbnet.engines.backends.devices.discovery import has_a_driver
from dfbnet.engines.backends.selection import BACKENDS, DeviceChoice
from dfbnet.engines.bundle.manifest import QUANTISED, Precision
from dfbnet.engines.child_process import ChildError
from dfbnet.export.doctor import machine
from dfbnet.export.doctor.agreement import measure_agreement
from dfbnet.export.doctor.bundles import export_for_checks
from dfbnet.export.doctor.isolation import TaskPool, TaskTimeoutError
from dfbnet.export.doctor.report import Agreement, GpuInfo, Report

log = logging.getLogger(__name__)

# By back end: why it cannot use the device at all, under None, and in each precision.
UnusableReasons: TypeAlias = dict[str, dict[Precision | None, str | None]]

_ON_CPU: UnusableReasons = {
    "tensorrt": {None: "it needs a GPU"},
    "onnxruntime": {},
    "torch": dict.fromkeys(QUANTISED, "it has no int8"),
}


def examine(
    choice: DeviceChoice,
    scratch: Path,
    precisions: Sequence[Precision] = get_args(Precision),
    seconds: float = math.inf,
) -> Report:
    """With no `precisions`, only describes the machine. Checks past `seconds` are skipped."""
    index = choice if isinstance(choice, int) else 0
    with TaskPool() as pool:
        gpu, no_gpu_reason, unusable = _inspect_gpu(index, pool)
    device: int | Literal["cpu"] = "cpu" if no_gpu_reason or choice == "cpu" else index
    problems = []
    if no_gpu_reason and choice != "cpu" and (choice is not None or gpu or has_a_driver()):
        problems.append(f"cannot use GPU {index}: {no_gpu_reason}")

    agreement = list[Agreement]()
    # A GPU that was asked for by number is never swapped for the CPU.
    if precisions and choice in (None, device):
        with TaskPool(seconds) as pool:
            found = _ON_CPU if device == "cpu" else unusable
            agreement = _Checks(device, found, scratch, pool).run(precisions)
    problems += filter(None, (check.problem for check in agreement))
    return Report(
        python=platform.python_version(),
        platform=platform.platform(),
        versions=machine.package_versions(),
        nvidia_driver=machine.nvidia_driver_version(),
        gpu=gpu,
        gpu_obstacle=no_gpu_reason,
        device=device,
        backend_obstacles={name: found[None] for name, found in unusable.items()},
        agreement=tuple(agreement),
        problems=tuple(problems),
    )


def _inspect_gpu(index: int, pool: TaskPool) -> tuple[GpuInfo | None, str | None, UnusableReasons]:
    """The GPU; why no back end can use it, if so; and why each cannot."""
    try:
        gpu = pool.isolated(partial(machine.describe_gpu, index))
    except ChildError as error:
        return None, str(error), {name: {None: "there is no GPU to use"} for name in BACKENDS}
    each = pool.map(partial(_unusable_reasons, index, pool), BACKENDS)
    unusable = dict(zip(BACKENDS, each, strict=True))
    is_unusable = all(found[None] for found in unusable.values())
    return gpu, "no back end suits it" if is_unusable else None, unusable


def _unusable_reasons(
    index: int, pool: TaskPool, backend: str
) -> dict[Precision | None, str | None]:
    try:
        return pool.isolated(partial(machine.unusable_reasons, backend, index))
    except ChildError as error:
        return {None: f"{backend} does not load: {error}"}


@dataclass(frozen=True)
class _Checks:
    device: int | Literal["cpu"]
    unusable: UnusableReasons
    scratch: Path
    pool: TaskPool

    def run(self, precisions: Sequence[Precision]) -> list[Agreement]:
        usable = [
            item for item in precisions if not all(self._skip_reason(b, item) for b in BACKENDS)
        ]
        log.info("Exporting %d bundles", len(usable))
        bundles = {item: self.pool.submit(self._export, item) for item in usable}
        checks = [
            self.pool.submit(self._agreement, bundles, backend, precision)
            for precision in precisions
            for backend in BACKENDS
        ]
        return [check.result() for check in checks]

    def _skip_reason(self, backend: str, precision: Precision) -> str | None:
        return self.unusable[backend].get(None) or self.unusable[backend].get(precision)

    def _export(self, precision: Precision) -> Path:
        out = self.scratch / precision
        try:
            self.pool.isolated(partial(export_for_checks, precision, out))
        except ChildError as error:
            raise type(error)(f"the export failed: {error}") from error
        return out

    def _agreement(
        self, bundles: dict[Precision, Future[Path]], backend: str, precision: Precision
    ) -> Agreement:
        result = partial(Agreement, backend=backend, precision=precision)
        if reason := self._skip_reason(backend, precision):
            return result(verdict="skipped", reason=reason)
        try:
            task = partial(measure_agreement, bundles[precision].result(), backend, self.device)
            log.info("Checking %s in %s", backend, precision)
            difference, tolerance = self.pool.isolated(task)
        except ChildError as error:
            if isinstance(error, TaskTimeoutError) and self.pool.is_time_up():
                return result(verdict="skipped", reason="the time was up; run `dfbnet doctor`")
            return result(verdict="failed", reason=str(error))
        return result(verdict="ok", difference=difference, tolerance=tolerance)
