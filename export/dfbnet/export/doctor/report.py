"""What the doctor found. These fields are the keys of `--json`."""

from typing import Literal, TypeAlias

from pydantic import computed_field

from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.validation import Frozen

Verdict: TypeAlias = Literal["ok", "skipped", "failed"]


class GpuInfo(Frozen):
    index: int
    name: str
    compute_capability: str
    free_memory_mib: int
    # The newest CUDA that the driver runs, and the library that calls it.
    cuda: str
    driver_library: str


class Agreement(Frozen):
    backend: str
    precision: Precision
    verdict: Verdict
    # Why it was skipped, or failed.
    reason: str | None = None
    # From PyTorch's probabilities in fp32, at the exit that comes nearest to its tolerance.
    difference: float | None = None
    tolerance: float | None = None


class Timing(Frozen):
    batch: int
    # With a full queue, batches follow each other at once, and their survivors merge.
    full_queue: bool
    # For one image.
    ms: float
    main_ms: float
    # The model in int8 alone, where the back end has int8.
    int8_ms: float | None
    segments_ms: float
    # False if the machine was too busy for the rounds to agree.
    is_steady: bool

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float:
        return self.main_ms / self.ms

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup_over_int8(self) -> float | None:
        return self.int8_ms and self.int8_ms / self.ms

    @computed_field  # type: ignore[prop-decorator]
    @property
    def device_busy(self) -> float:
        return self.segments_ms / self.ms


class Benchmark(Frozen):
    job: str
    network: str
    weights: Literal["random"]
    branches: tuple[str, ...]
    imposed_exit_ratios: tuple[float, ...]
    backend: str
    precision: Precision
    verdict: Verdict
    reason: str | None = None
    cuda_graphs: bool = False
    timings: tuple[Timing, ...] = ()


class NetworkCost(Frozen):
    network: str
    size: int
    int8: bool
    batch: int
    # For one image.
    ms: float


class CostTable(Frozen):
    backend: str
    # Of the networks that are not in int8.
    precision: Precision
    verdict: Verdict
    reason: str | None = None
    networks: tuple[NetworkCost, ...] = ()


class Report(Frozen):
    python: str
    platform: str
    # None for a package that is not installed.
    versions: dict[str, str | None]
    nvidia_driver: str | None
    gpu: GpuInfo | None
    gpu_obstacle: str | None
    # Where the checks ran: a GPU's number, or "cpu".
    device: int | Literal["cpu"]
    # For each back end: why it cannot use the GPU, or None if it can.
    backend_obstacles: dict[str, str | None]
    agreement: tuple[Agreement, ...]
    benchmarks: tuple[Benchmark, ...]
    costs: CostTable | None
    # Empty if all is well.
    problems: tuple[str, ...]
