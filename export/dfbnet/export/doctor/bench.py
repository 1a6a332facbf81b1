"""`doctor --bench`: the README's table and each candidate's cost, on this machine."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dfbnet.export.doctor.isolation import TaskError, TaskTimeoutError, isolated
from dfbnet.export.doctor.parts import Part, baselines_of, segments_of
from dfbnet.export.doctor.report import Benchmark, CostTable, Verdict
from dfbnet.export.doctor.timing import ExportedParts, export_part, time_networks, time_workload
from dfbnet.export.doctor.workloads import Network, Workload
from dfbnet.export.target import ServingTarget

log = logging.getLogger(__name__)

# To build the last candidate, and then to time them all.
_LAST_NETWORK_SECONDS = 45


@dataclass(frozen=True)
class Bench:
    target: ServingTarget
    scratch: Path
    pool: Executor
    # By `monotonic`. What is not done by then is skipped.
    deadline: float

    def run(
        self, workloads: Sequence[Workload], networks: Sequence[Network]
    ) -> tuple[list[Benchmark], CostTable]:
        has_int8 = self.target.int8_obstacle is None
        if not has_int8:
            workloads = [item.without_int8() for item in workloads]
            networks = [item for item in networks if not item.int8]
        parts = [
            part for item in workloads for part in segments_of(item) + baselines_of(item, has_int8)
        ]
        # Exports first: nothing else may run while anything is timed.
        exported = self._export(parts)
        benchmarks = [self._benchmark(item, exported) for item in workloads]
        others = self._export([Part(item) for item in networks if Part(item) not in exported])
        return benchmarks, self._costs(networks, {**exported, **others})

    def _export(self, parts: Sequence[Part]) -> ExportedParts:
        # Its modules cannot leave the process that made them.
        if self.target.backend == "torch":
            return {}
        parts = list(dict.fromkeys(parts))
        log.info("Exporting %d graphs", len(parts))
        tasks = (partial(export_part, self.target, self.scratch, part) for part in parts)
        futures = [self.pool.submit(isolated, task, math.inf, self.deadline) for task in tasks]
        # One that failed is tried again where it is needed, which reports why.
        done = zip(parts, futures, strict=True)
        return {part: future.result() for part, future in done if not future.exception()}

    def _benchmark(self, workload: Workload, exported: ExportedParts) -> Benchmark:
        result = partial(
            Benchmark,
            job=workload.job,
            network=workload.model.name,
            weights="random",
            branches=tuple(str(network) for network, _ in workload.branches),
            imposed_exit_ratios=workload.exit_ratios,
            backend=self.target.backend,
            precision=self.target.precision,
        )
        if not workload.branches:
            return result(
                verdict="skipped", reason=f"its plan is int8, and {self.target.int8_obstacle}"
            )
        log.info("Timing %s on %s", workload.model.name, workload.job)
        try:
            task = partial(time_workload, self.target, self.scratch, exported, workload)
            timings, cuda_graphs = isolated(task, math.inf, self.deadline)
        except TaskError as error:
            return result(verdict=_verdict(error), reason=str(error))
        return result(verdict="ok", cuda_graphs=cuda_graphs, timings=tuple(timings))

    def _costs(self, networks: Sequence[Network], exported: ExportedParts) -> CostTable:
        result = partial(CostTable, backend=self.target.backend, precision=self.target.precision)
        log.info("Timing %d networks by themselves", len(networks))
        last_start = self.deadline - _LAST_NETWORK_SECONDS
        try:
            task = partial(time_networks, self.target, self.scratch, exported, networks, last_start)
            rows = isolated(task, math.inf, self.deadline)
        except TaskError as error:
            return result(verdict=_verdict(error), reason=str(error))
        left_out = len(networks) - len(rows)
        reason = f"the time was up before the last {left_out}" if left_out else None
        return result(verdict="ok", reason=reason, networks=tuple(rows))


def _verdict(error: TaskError) -> Verdict:
    return "skipped" if isinstance(error, TaskTimeoutError) else "failed"
