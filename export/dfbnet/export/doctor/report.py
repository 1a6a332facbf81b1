"""What the doctor found. These fields are the keys of `--json`, so their names must stay."""

from typing import Literal, TypeAlias

from pydantic import ConfigDict, Field, computed_field

from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.jobs.end_to_end import EndToEnd
from dfbnet.engines.validation import Frozen
from dfbnet.export.doctor.step_names import Step

Verdict: TypeAlias = Literal["ok", "skipped", "failed"]
# A partial step was stopped early, and its rows so far are kept.
StepVerdict: TypeAlias = Verdict | Literal["partial"]


class _WithRatios(Frozen):
    # Computed fields are saved, and so are there when the file is read back.
    model_config = ConfigDict(extra="ignore")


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
    # Why the check was skipped, or failed.
    reason: str | None = None
    # From PyTorch's fp32 probabilities, at the exit that is nearest to its tolerance.
    difference: float | None = None
    tolerance: float | None = None

    @property
    def problem(self) -> str | None:
        return f"{self.backend} failed in {self.precision}" if self.verdict == "failed" else None


class StepResult(Frozen):
    verdict: StepVerdict
    reason: str | None = None
    seconds: float


class Setup(Frozen):
    """What a step timed."""

    model: str
    weights: Literal["random", "own"]
    photos: str
    backend: str
    precision: Precision
    # By exit, as measured on these images. Fused answers count for the last exit.
    exit_ratios: tuple[float, ...]
    # The thresholds were set to give those ratios, so the figures say nothing of accuracy.
    is_imposed: bool


class Timing(_WithRatios):
    batch: int
    # With a full queue, batches follow each other at once, and their survivors merge.
    full_queue: bool
    # For one image.
    ms: float
    main_ms: float
    # The built-in model in int8 alone, where the back end has int8 and the step had time for it.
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
    weights: Literal["random", "own"]
    branches: tuple[str, ...]
    imposed_exit_ratios: tuple[float, ...]
    backend: str
    precision: Precision
    verdict: Verdict
    reason: str | None = None
    cuda_graphs: bool = False
    timings: tuple[Timing, ...] = ()
    setup: Setup


class NetworkCost(Frozen):
    network: str
    size: int
    int8: bool
    batch: int
    # For one image.
    ms: float


class CostTable(Frozen):
    backend: str
    # For the networks that are not in int8.
    precision: Precision
    verdict: Verdict
    reason: str | None = None
    networks: tuple[NetworkCost, ...] = ()


class DecodeTiming(Frozen):
    """From a file's bytes to the model's pixels."""

    photos: str
    mean_bytes: int
    one_core_ms: float
    cores: int
    cpu_per_second: float
    gpu_per_second: float | None = None
    # The share of the files that the GPU's decoder takes. The CPU would decode the others.
    gpu_share: float | None = None
    # The largest difference from the CPU's pixels, in levels of 255.
    gpu_distance: int | None = None
    # Why the GPU's decoder was not timed.
    gpu_obstacle: str | None = None


class JobTiming(_WithRatios):
    setup: Setup
    # For both the cascade and the full model.
    decode_on: str
    end_to_end: EndToEnd

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float:
        return self.end_to_end.speedup


class Served(Frozen):
    answers: int
    # Requests that got a status other than 200.
    refused: int
    per_second: float
    median_ms: float
    p99_ms: float
    early_exit_rate: float
    # As a share of one core. Near 1, the client is the limit.
    client_busy: float


class ServerTiming(_WithRatios):
    setup: Setup
    connections: int
    rounds: int
    cascade: Served
    full_model: Served

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float:
        return self.cascade.per_second / self.full_model.per_second


class OptimizeRun(Frozen):
    model: str
    photos: str
    backend: str
    # For each stage that has ended, in order.
    stage_seconds: dict[str, float] = Field(default_factory=dict)
    # These are None until the run ends. With no exits, `obstacle` says why none saved time.
    exits: tuple[str, ...] | None = None
    obstacle: str | None = None
    speedup: float | None = None
    end_to_end_speedup: float | None = None


# What one step measures.
Section: TypeAlias = (
    CostTable
    | tuple[Benchmark, ...]
    | tuple[DecodeTiming, ...]
    | tuple[JobTiming, ...]
    | ServerTiming
    | OptimizeRun
)


class Report(Frozen):
    format: Literal["dfbnet-doctor"] = "dfbnet-doctor"
    python: str
    platform: str
    # None for a package that is not installed.
    versions: dict[str, str | None]
    nvidia_driver: str | None
    gpu: GpuInfo | None
    # Why no back end can use the GPU, or None if one can.
    gpu_obstacle: str | None
    # Where the checks ran: a GPU's number, or "cpu".
    device: int | Literal["cpu"]
    # For each back end: why it cannot use the GPU, or None if it can.
    backend_obstacles: dict[str, str | None]
    agreement: tuple[Agreement, ...]
    # How each step of `--bench` ended, and then what each measured.
    steps: dict[Step, StepResult] = Field(default_factory=dict)
    costs: CostTable | None = None
    benchmarks: tuple[Benchmark, ...] = ()
    decoding: tuple[DecodeTiming, ...] = ()
    job: tuple[JobTiming, ...] = ()
    server: ServerTiming | None = None
    optimize: OptimizeRun | None = None
    # Empty if all is well.
    problems: tuple[str, ...]
