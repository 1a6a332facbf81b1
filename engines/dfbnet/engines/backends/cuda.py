"""Rows in a GPU's memory, and the one stream on which all of a chain's work is queued."""

import functools
import importlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.backends.interfaces import Buffer
from dfbnet.engines.decision import Scores
from dfbnet.engines.errors import BackendError
from dfbnet.engines.images import Pixels
from dfbnet.engines.manifest import TensorSpec

# CU_STREAM_NON_BLOCKING: no hidden waits on the default stream, which would also break a capture.
_NON_BLOCKING = 1


class CudaDevice:
    gpu: int | None

    def __init__(self, index: int) -> None:
        self._driver = open_driver()
        if index >= (count := self._driver.Device.count()):
            raise BackendError(f"there is no GPU {index}: this machine has {count}, from 0")
        card = self._driver.Device(index)
        self.gpu = index
        self.card: str = card.name()
        self.name = f"cuda:{index} ({self.card})"
        self.architecture = "sm{}{}".format(*card.compute_capability())
        self.arrays: dict[Buffer, NDArray[Any]] = {}
        # Whatever must be released while the context is current, last in first out.
        self.resources = ExitStack()
        self._context = _primary_context(self._driver, index)
        with self:
            self._stream = self._driver.Stream(_NON_BLOCKING)
        self.stream_handle: int = self._stream.handle

    def __enter__(self) -> None:
        self._context.push()

    def __exit__(self, *_: object) -> None:
        self._context.pop()

    def buckets(self, max_batch: int) -> Sequence[int]:
        return gpu_buckets(max_batch)

    def allocate_bytes(self, size: int) -> int:
        # The driver aligns each allocation to the 256 bytes that TensorRT asks for.
        allocation = self._driver.mem_alloc(size)
        self.resources.callback(allocation.free)
        return int(allocation)

    def allocate(self, spec: TensorSpec, rows: int, host_visible: bool = False) -> Buffer:
        buffer = Buffer(spec, self.allocate_bytes(rows * spec.row_bytes), spec.row_bytes)
        if host_visible:
            # Pinned, so that copies are queued on the stream and do not block the host.
            shape = (rows, *spec.shape)
            self.arrays[buffer] = self._driver.pagelocked_empty(shape, np.dtype(spec.dtype))
        return buffer

    def upload(self, buffer: Buffer, rows: Sequence[Pixels]) -> None:
        # The last upload is over: every step ends in `download`, which waits for the stream.
        pinned = self.arrays[buffer][: len(rows)]
        for position, row in enumerate(rows):
            pinned[position] = row
        self._driver.memcpy_htod_async(buffer.address, pinned, self._stream)

    def download(self, buffer: Buffer, count: int) -> Scores:
        pinned = self.arrays[buffer][:count]
        self._driver.memcpy_dtoh_async(pinned, buffer.address, self._stream)
        self.synchronize()
        return pinned

    def copy_rows(
        self, target: Buffer, to_row: int, source: Buffer, from_row: int, count: int
    ) -> None:
        self._driver.memcpy_dtod_async(
            target.address + to_row * target.row_bytes,
            source.address + from_row * source.row_bytes,
            count * source.row_bytes,
            self._stream,
        )

    def synchronize(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        if self._stream is None:
            return
        with self:
            # A device that has failed has no work in flight.
            with suppress(self._driver.Error):
                self.synchronize()
            self.resources.close()
            # pycuda frees these two with their last reference.
            self.arrays.clear()
            self._stream = None


def gpu_buckets(max_batch: int) -> tuple[int, ...]:
    """Powers of two, then `max_batch`."""
    return (*(1 << power for power in range((max_batch - 1).bit_length())), max_batch)


def open_driver() -> Any:
    """`pycuda.driver`, initialised. Raises `BackendError`, with the reason, if there is no GPU."""
    try:
        driver = importlib.import_module("pycuda.driver")
    except ModuleNotFoundError as error:
        raise BackendError("pycuda is not installed; it comes with the `tensorrt` extra") from error
    except ImportError as error:
        raise BackendError(f"the NVIDIA driver did not load: {error}") from error
    try:
        driver.init()
    except driver.Error as error:
        raise BackendError(f"the NVIDIA driver found no GPU: {error}") from error
    return driver


@functools.cache
def _primary_context(driver: Any, index: int) -> Any:
    """TensorRT, ONNX Runtime and PyTorch all use this one, so it is kept until the process ends."""
    return driver.Device(index).retain_primary_context()
