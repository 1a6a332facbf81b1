"""The order of the checks. Whatever one of them does, the others keep their results."""

import logging
import platform
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Literal, TypeAlias, get_args

from dfbnet.engines.backends.devices.discovery import has_a_driver
from dfbnet.engines.backends.selection import BACKENDS, DeviceChoice, check_backend_name
from dfbnet.engines.bundle.manifest import QUANTISED, Precision
from dfbnet.engines.cores import usable_cores
from dfbnet.export.doctor import machine
from dfbnet.export.doctor.agreement import measure_agreement
from dfbnet.export.doctor.bench import Bench
from dfbnet.export.doctor.bundles import export_for_checks
from dfbnet.export.doctor.isolation import TaskError, isolated
from dfbnet.export.doctor.report import Agreement, Benchmark, CostTable, GpuInfo, Report
from dfbnet.export.doctor.workloads import CANDIDATES, Workload
from dfbnet.export.target import ServingTarget

log = logging.getLogger(__name__)

# By back end: why it cannot use the device at all, under None, and in each precision.
Obstacles: TypeAlias = dict[str, dict[Precision | None, str | None]]

# An export can take 2 GB, and a check holds a CUDA context.
_MOST_PROCESSES = 8
# A card is often rented by the minute. The rest of eight minutes is for the start and the end.
_SECONDS_ON_GPU, _SECONDS_AT_LEISURE = 465, 7200
_ON_CPU: Obstacles = {
    "tensorrt": {None: "it needs a GPU"},
    "onnxruntime": {},
    "torch": dict.fromkeys(QUANTISED, "it has no int8"),
}


def examine(
    choice: DeviceChoice,
    scratch: Path,
    workloads: Sequence[Workload] = (),
    precisions: Sequence[Precision] = get_args(Precision),
    preset: str = "cifar10",
    backend: str = "auto",
) -> Report:
    """Every back end is checked. Only `backend` is timed."""
    check_backend_name(backend)
    started, index = monotonic(), choice if isinstance(choice, int) else 0
    gpu, obstacle, obstacles = _inspect_gpu(index)
    device: int | Literal["cpu"] = "cpu" if obstacle or choice == "cpu" else index
    problems = []
    if obstacle and choice != "cpu" and (choice is not None or gpu or has_a_driver()):
        problems.append(f"cannot use GPU {index}: {obstacle}")

    agreement, benchmarks, costs = list[Agreement](), list[Benchmark](), None
    # A GPU that was asked for by number is never swapped for the CPU.
    if choice in (None, device):
        with ThreadPoolExecutor(min(usable_cores(), _MOST_PROCESSES)) as pool:
            limit = _SECONDS_ON_GPU if workloads and device != "cpu" else _SECONDS_AT_LEISURE
            found = _ON_CPU if device == "cpu" else obstacles
            checks = _Checks(device, found, scratch, pool, deadline := started + limit)
            agreement = checks.run(preset, precisions)
            if workloads and (target := _target(backend, device, agreement)):
                benchmarks, costs = Bench(target, scratch, pool, deadline).run(
                    workloads, CANDIDATES
                )
            elif workloads:
                problems.append(f"nothing was timed, as --backend {backend} passed no check")
        problems += _problems(agreement, benchmarks, costs)
    return Report(
        python=platform.python_version(),
        platform=platform.platform(),
        versions=machine.package_versions(),
        nvidia_driver=machine.nvidia_driver_version(),
        gpu=gpu,
        gpu_obstacle=obstacle,
        device=device,
        backend_obstacles={name: found[None] for name, found in obstacles.items()},
        agreement=tuple(agreement),
        benchmarks=tuple(benchmarks),
        costs=costs,
        problems=tuple(problems),
    )


def _inspect_gpu(index: int) -> tuple[GpuInfo | None, str | None, Obstacles]:
    """The card; why no back end can use it, if so; and why each cannot."""
    try:
        gpu = isolated(partial(machine.describe_gpu, index))
    except TaskError as error:
        return None, str(error), {name: {None: "there is no GPU to use"} for name in BACKENDS}
    obstacles: Obstacles = {}
    for backend in BACKENDS:
        try:
            obstacles[backend] = isolated(partial(machine.backend_obstacles, backend, index))
        except TaskError as error:
            obstacles[backend] = {None: f"{backend} does not load: {error}"}
    is_useless = all(found[None] for found in obstacles.values())
    return gpu, "no back end suits it" if is_useless else None, obstacles


def _target(
    backend: str, device: int | Literal["cpu"], agreement: Sequence[Agreement]
) -> ServingTarget | None:
    """What `optimize` would take."""
    served = "fp32" if device == "cpu" else "fp16"
    for check in agreement:
        if (check.precision, check.verdict) == (served, "ok") and backend in (
            "auto",
            check.backend,
        ):
            return isolated(partial(ServingTarget.choices, check.backend, device))[0]
    return None


def _problems(
    agreement: list[Agreement], benchmarks: list[Benchmark], costs: CostTable | None
) -> Iterator[str]:
    for check in agreement:
        if check.verdict == "failed":
            yield f"{check.backend} failed in {check.precision}"
    for benchmark in benchmarks:
        if benchmark.verdict == "failed":
            yield f"{benchmark.backend} failed on {benchmark.network}"
    if costs and costs.verdict == "failed":
        yield f"{costs.backend} failed on a candidate network"


@dataclass(frozen=True)
class _Checks:
    device: int | Literal["cpu"]
    obstacles: Obstacles
    scratch: Path
    pool: Executor
    deadline: float

    def run(self, preset: str, precisions: Sequence[Precision]) -> list[Agreement]:
        usable = [item for item in precisions if not all(self._skips(b, item) for b in BACKENDS)]
        log.info("Exporting %d bundles", len(usable))
        bundles = {item: self.pool.submit(self._export, preset, item) for item in usable}
        checks = [
            self.pool.submit(self._agreement, bundles, backend, precision)
            for precision in precisions
            for backend in BACKENDS
        ]
        return [check.result() for check in checks]

    def _skips(self, backend: str, precision: Precision) -> str | None:
        return self.obstacles[backend].get(None) or self.obstacles[backend].get(precision)

    def _export(self, preset: str, precision: Precision) -> Path:
        try:
            task = partial(export_for_checks, preset, precision, out := self.scratch / precision)
            isolated(task, deadline=self.deadline)
        except TaskError as error:
            raise TaskError(f"the export failed: {error}") from error
        return out

    def _agreement(
        self, bundles: dict[Precision, Future[Path]], backend: str, precision: Precision
    ) -> Agreement:
        result = partial(Agreement, backend=backend, precision=precision)
        if reason := self._skips(backend, precision):
            return result(verdict="skipped", reason=reason)
        try:
            task = partial(measure_agreement, bundles[precision].result(), backend, self.device)
            log.info("Checking %s in %s", backend, precision)
            difference, tolerance = isolated(task, deadline=self.deadline)
        except TaskError as error:
            return result(verdict="failed", reason=str(error))
        return result(verdict="ok", difference=difference, tolerance=tolerance)
