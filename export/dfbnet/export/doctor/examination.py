"""The order of the checks. Whatever one of them does, the others keep their results."""

import logging
import platform
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from dfbnet.engines.backends.devices.discovery import has_a_driver
from dfbnet.engines.backends.selection import BACKENDS, DeviceChoice
from dfbnet.engines.bundle.manifest import QUANTISED, Precision
from dfbnet.engines.cores import usable_cores
from dfbnet.export.doctor import machine
from dfbnet.export.doctor.agreement import measure_agreement
from dfbnet.export.doctor.bundles import export_for_checks
from dfbnet.export.doctor.isolation import TaskError, isolated
from dfbnet.export.doctor.report import Agreement, Benchmark, GpuInfo, Report
from dfbnet.export.doctor.timing import BATCHES, time_bundle

log = logging.getLogger(__name__)

_CHECKED_BATCH = 8
# An export can take 2 GB, and a check holds a CUDA context.
_MOST_PROCESSES = 8


@dataclass(frozen=True)
class Workload:
    network: str
    weights: Literal["trained", "random"]
    exit_ratios: tuple[float, ...]


WORKLOADS = (
    # As its default thresholds divide CIFAR-10's test images.
    Workload("dfb-cifar10", "trained", (0.812, 0.091, 0.097)),
    # The paper's row for the thresholds 0.99, 0.975 and 0.75.
    Workload("paper-cifar10", "random", (0.8003, 0.1153, 0.0844)),
    Workload("resnet50", "random", (0.7, 0.3)),
    Workload("vit-b", "random", (0.7, 0.3)),
)


def examine(
    choice: DeviceChoice,
    scratch: Path,
    workloads: Sequence[Workload] = (),
    precisions: Sequence[Precision] = get_args(Precision),
    preset: str = "cifar10",
) -> Report:
    index = choice if isinstance(choice, int) else 0
    gpu, obstacle, obstacles = _survey(index)
    device: int | Literal["cpu"] = "cpu" if obstacle or choice == "cpu" else index
    problems = []
    if obstacle and choice != "cpu" and (choice is not None or gpu or has_a_driver()):
        problems.append(f"cannot use GPU {index}: {obstacle}")

    agreement, benchmarks = list[Agreement](), list[Benchmark]()
    # A GPU that was asked for by number is never swapped for the CPU.
    if choice in (None, device):
        skipped = {"tensorrt": "it needs a GPU"} if device == "cpu" else obstacles
        with ThreadPoolExecutor(min(usable_cores(), _MOST_PROCESSES)) as pool:
            checks = _Checks(device, skipped, scratch, pool)
            agreement, benchmarks = checks.run(preset, precisions, workloads)
        problems += _problems(agreement, benchmarks)
    return Report(
        python=platform.python_version(),
        platform=platform.platform(),
        versions=machine.package_versions(),
        nvidia_driver=machine.nvidia_driver_version(),
        gpu=gpu,
        gpu_obstacle=obstacle,
        device=device,
        backend_obstacles=obstacles,
        agreement=tuple(agreement),
        benchmarks=tuple(benchmarks),
        problems=tuple(problems),
    )


def _survey(index: int) -> tuple[GpuInfo | None, str | None, dict[str, str | None]]:
    """The card; why no back end can use it, if so; and why each cannot."""
    try:
        gpu = isolated(partial(machine.describe_gpu, index))
    except TaskError as error:
        return None, str(error), dict.fromkeys(BACKENDS, "there is no GPU to use")
    obstacles = {}
    for backend in BACKENDS:
        try:
            obstacles[backend] = isolated(partial(machine.backend_obstacle, backend, index))
        except TaskError as error:
            obstacles[backend] = f"{backend} does not load: {error}"
    return gpu, "no back end suits it" if all(obstacles.values()) else None, obstacles


def _problems(agreement: list[Agreement], benchmarks: list[Benchmark]) -> Iterator[str]:
    for check in agreement:
        if check.verdict == "failed":
            yield f"{check.backend} failed in {check.precision}"
    for benchmark in benchmarks:
        if benchmark.verdict == "failed":
            yield f"{benchmark.backend} failed on {benchmark.network}"


@dataclass(frozen=True)
class _Checks:
    device: int | Literal["cpu"]
    skipped: dict[str, str | None] | dict[str, str]
    scratch: Path
    pool: ThreadPoolExecutor

    def run(
        self, preset: str, precisions: Sequence[Precision], workloads: Sequence[Workload]
    ) -> tuple[list[Agreement], list[Benchmark]]:
        served: Precision = "fp32" if self.device == "cpu" else "fp16"
        log.info("Exporting %d bundles", len(precisions) + len(workloads))
        timed = [self._export(item.network, served, max(BATCHES)) for item in workloads]
        checked = [self._export(preset, precision, _CHECKED_BATCH) for precision in precisions]
        agreement = [
            self.pool.submit(self._agreement, bundle, backend, precision)
            for precision, bundle in zip(precisions, checked, strict=True)
            for backend in BACKENDS
        ]
        # Nothing else may run while anything is timed.
        wait(timed)
        wait(agreement)
        benchmarks = [
            self._benchmark(bundle, backend, served, workload)
            for workload, bundle in zip(workloads, timed, strict=True)
            for backend in BACKENDS
            if not self.skipped.get(backend)
        ]
        return [check.result() for check in agreement], benchmarks

    def _export(self, network: str, precision: Precision, max_batch: int) -> Future[Path]:
        def export() -> Path:
            out = self.scratch / f"{Path(network).name}-{precision}-{max_batch}"
            try:
                isolated(partial(export_for_checks, network, precision, max_batch, out))
            except TaskError as error:
                raise TaskError(f"the export failed: {error}") from error
            return out

        return self.pool.submit(export)

    def _agreement(self, bundle: Future[Path], backend: str, precision: Precision) -> Agreement:
        result = partial(Agreement, backend=backend, precision=precision)
        if reason := self.skipped.get(backend):
            return result(verdict="skipped", reason=reason)
        if backend == "torch" and precision in QUANTISED:
            return result(verdict="skipped", reason="it has no int8")
        try:
            task = partial(measure_agreement, bundle.result(), backend, self.device)
            log.info("Checking %s in %s", backend, precision)
            difference, tolerance = isolated(task)
        except TaskError as error:
            return result(verdict="failed", reason=str(error))
        return result(verdict="ok", difference=difference, tolerance=tolerance)

    def _benchmark(
        self, bundle: Future[Path], backend: str, precision: Precision, workload: Workload
    ) -> Benchmark:
        result = partial(
            Benchmark,
            network=workload.network,
            weights=workload.weights,
            imposed_exit_ratios=workload.exit_ratios,
            backend=backend,
            precision=precision,
        )
        log.info("Timing %s with %s", workload.network, backend)
        try:
            task = partial(time_bundle, bundle.result(), backend, self.device, workload.exit_ratios)
            timings, cuda_graphs = isolated(task)
        except TaskError as error:
            return result(verdict="failed", reason=str(error))
        return result(verdict="ok", cuda_graphs=cuda_graphs, timings=tuple(timings))
