"""The back end, device, precision and batch size that a bundle is built and timed for."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

from dfbnet.engines.backends.devices.discovery import find_gpu, open_driver
from dfbnet.engines.backends.selection import DeviceChoice, candidates, unusable_reason
from dfbnet.engines.bundle.manifest import FULL_MODEL_PRECISION, Precision
from dfbnet.engines.errors import BackendError, DfbnetError, ShortageError, is_out_of_gpu_memory

log = logging.getLogger(__name__)

T = TypeVar("T")

_OR_THE_CPU = "To make a bundle for a CPU instead, give --device cpu"

MAX_BATCH = 32
WITH_INT8 = {floats: mixed for mixed, floats in FULL_MODEL_PRECISION.items()}


@dataclass(frozen=True)
class ServingTarget:
    backend: str
    gpu: int | None
    # Of the full model, and of every branch that is not in int8.
    precision: Precision
    # Why no branch may be in int8, or None if they may.
    no_int8_reason: str | None
    batch_size: int
    threads: int | None

    @classmethod
    def choices(
        cls,
        backend: str,
        device: DeviceChoice,
        precision: Precision | None = None,
        int8_by_default: bool = True,
        batch_size: int | None = None,
        threads: int | None = None,
    ) -> list[Self]:
        """The targets in the order that `serve` would try, except those known not to work.

        They are all on one device, since a plan made for a CPU does not suit a GPU.
        """
        if precision == "int8":
            raise DfbnetError(
                "int8 would change the full model's own answers; use int8-branches on a CPU, or "
                "int8-branches-fp16 on a GPU"
            )
        wants_int8 = precision in FULL_MODEL_PRECISION if precision else int8_by_default
        asked = precision and FULL_MODEL_PRECISION.get(precision, precision)
        if device is None:
            _require_usable_gpu_if_any()
        found: list[Self] = []
        reasons = []
        for name, gpu in candidates(backend, device):
            if found and found[0].gpu != gpu:
                break
            floats = asked or ("fp32" if gpu is None else "fp16")
            if reason := _unusable_reason(name, gpu, floats):
                reasons.append(reason)
                continue
            no_int8 = (
                _no_int8_reason(name, gpu, floats) if wants_int8 else "--precision rules it out"
            )
            # A GPU that is worth saving is busy, and so runs full batches.
            batch = batch_size or (1 if gpu is None else MAX_BATCH)
            found.append(cls(name, gpu, floats, no_int8, batch, threads))
        if not found:
            raise BackendError(f"cannot use --backend {backend}: {'. '.join(reasons)}")
        if reasons:
            log.info("Skipping a back end: %s", ". ".join(reasons))
        return found

    @property
    def device(self) -> DeviceChoice:
        return "cpu" if self.gpu is None else self.gpu

    def __str__(self) -> str:
        return f"{self.backend} on {'the CPU' if self.gpu is None else f'GPU {self.gpu}'}"

    def bundle_precision(self, has_int8: bool) -> Precision:
        return WITH_INT8[self.precision] if has_int8 else self.precision


def on_first_that_works(
    targets: Sequence[ServingTarget], attempt: Callable[[ServingTarget], T]
) -> T:
    """A back end can fail at any step, even the last build, and the next may still do the job."""
    failures: list[str] = []
    for target in targets:
        if failures:
            log.warning("Using %s, since %s", target, failures[-1])
        try:
            with needing_memory_on(target.gpu):
                return attempt(target)
        except BackendError as error:
            failures.append(str(error))
    remedy = "" if targets[0].gpu is None else f". {_OR_THE_CPU}"
    raise BackendError("; and ".join(failures) + remedy)


@contextmanager
def needing_memory_on(gpu: int | None) -> Iterator[None]:
    """A full GPU ends the run. Going on with a slower back end would leave a worse plan."""
    try:
        yield
    except Exception as error:  # Each library has its own types.
        if gpu is None or not is_out_of_gpu_memory(error):
            raise
        raise ShortageError(
            f"GPU {gpu} ran out of memory. Free some (nvidia-smi shows what holds it), name "
            "another GPU with --device, or ask for less with a smaller --batch-size or "
            "--train-minutes 0. The output is as it was, and the next run reuses the scores so far"
        ) from error


def _require_usable_gpu_if_any() -> None:
    """A full GPU accepts no new process, which `candidates` would treat as having no GPU."""
    try:
        driver = open_driver()
    except BackendError:
        return
    try:
        find_gpu(driver, 0)
    except BackendError as error:
        raise BackendError(f"{error}. {_OR_THE_CPU}") from error


def _unusable_reason(backend: str, gpu: int | None, precision: Precision) -> str | None:
    if gpu is None:
        return None
    return unusable_reason(backend, find_gpu(open_driver(), gpu), precision)


def _no_int8_reason(backend: str, gpu: int | None, floats: Precision) -> str | None:
    if backend == "torch":
        return "the torch back end has no int8"
    if backend == "onnxruntime" and gpu is not None:
        return "on a GPU, int8 needs TensorRT"
    return (
        "this TensorRT has no int8 for this GPU"
        if _unusable_reason(backend, gpu, WITH_INT8[floats])
        else None
    )
