"""How the bundle will be served, which is how everything is timed."""

from dataclasses import dataclass
from typing import Self

from dfbnet.engines.backends.devices.discovery import find_card, open_driver
from dfbnet.engines.backends.selection import DeviceChoice, candidates, library_obstacle
from dfbnet.engines.bundle.manifest import MAIN_STREAM_PRECISION, Precision
from dfbnet.engines.errors import BackendError, DfbnetError

MAX_BATCH = 32


@dataclass(frozen=True)
class ServingTarget:
    backend: str
    gpu: int | None
    # Of the main stream, and of every branch that is not in int8.
    precision: Precision
    allows_int8: bool
    batch_size: int
    threads: int | None

    @classmethod
    def choose(
        cls,
        backend: str,
        device: DeviceChoice,
        precision: Precision | None,
        int8_by_default: bool,
        batch_size: int | None,
        threads: int | None,
    ) -> Self:
        if precision == "int8":
            raise DfbnetError(
                "int8 would change the main stream's own answers; use int8-branches on a CPU, or "
                "int8-branches-fp16 on a GPU"
            )
        name, gpu = _first_usable(backend, device)
        floats: Precision = "fp32" if gpu is None else "fp16"
        allows_int8 = precision in MAIN_STREAM_PRECISION if precision else int8_by_default
        return cls(
            name,
            gpu,
            MAIN_STREAM_PRECISION.get(precision, precision) if precision else floats,
            # ONNX Runtime's CUDA provider has no integer convolutions.
            allows_int8 and (gpu is None or name == "tensorrt"),
            # A GPU that is worth saving is busy, and so runs full batches.
            batch_size or (1 if gpu is None else MAX_BATCH),
            threads,
        )

    @property
    def device(self) -> DeviceChoice:
        return "cpu" if self.gpu is None else self.gpu

    def bundle_precision(self, has_int8: bool) -> Precision:
        by_floats = {floats: mixed for mixed, floats in MAIN_STREAM_PRECISION.items()}
        return by_floats[self.precision] if has_int8 else self.precision


def _first_usable(backend: str, device: DeviceChoice) -> tuple[str, int | None]:
    reason = "branches are tried as ONNX graphs, which the torch back end does not run"
    for name, gpu in candidates(backend, device):
        if name == "torch":
            continue
        obstacle = None if gpu is None else library_obstacle(name, find_card(open_driver(), gpu))
        if obstacle is None:
            return name, gpu
        reason = obstacle
    raise BackendError(f"cannot search with --backend {backend}: {reason}")
