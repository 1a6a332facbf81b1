"""Rows in a GPU's memory, and the stream on which a chain's work is queued."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, islice
from time import perf_counter

import numpy as np

from dfbnet.engines.backends.devices.cuda_graphs import GraphRecorder
from dfbnet.engines.backends.devices.cuda_lane import CudaLane
from dfbnet.engines.backends.devices.discovery import find_gpu, open_driver
from dfbnet.engines.backends.devices.kernels import Kernels
from dfbnet.engines.bundle.manifest import TensorSpec
from dfbnet.engines.errors import BackendError
from dfbnet.engines.runtime.interfaces import Buffer, Lane, Launch, Moves

log = logging.getLogger(__name__)

# One launch runs while the host prepares the next. The third covers a launch that is too short.
_LANES = 3
# With more copies than this, one kernel is quicker. Its `Moves` struct holds this many rows.
_MAX_COPIES, _ROWS_IN_A_KERNEL = 3, 256


class CudaDevice:
    gpu: int | None
    clock = staticmethod(perf_counter)

    def __init__(self, index: int, only_buckets: Sequence[int] = ()) -> None:
        """TensorRT tunes each bucket on its own, so a trial saves minutes with `only_buckets`."""
        self._only_buckets = only_buckets
        self.driver = open_driver()
        self.properties = find_gpu(self.driver, index)
        self.gpu = index
        self.name = f"cuda:{index} ({self.properties.name})"
        # Whatever must be released while the context is current, last in first out.
        self.resources = ExitStack()
        self._closed = False
        with self:
            self.stream = self.driver.create_stream()
            self._upload_stream = self.driver.create_stream()
            self._kernels = self._load_kernels()
        self.recorder = GraphRecorder(self.stream, self.resources)

    def __enter__(self) -> None:
        self.driver.push_context(self.properties.index)

    def __exit__(self, *_: object) -> None:
        self.driver.pop_context()

    def buckets(self, max_batch: int, largest: int) -> Sequence[int]:
        larger = (max_batch << power for power in range(1, (largest // max_batch).bit_length()))
        return self._only_buckets or (*gpu_buckets(max_batch), *larger)

    def allocate(self, spec: TensorSpec, rows: int) -> Buffer:
        return Buffer(spec, rows, self.driver.allocate(rows * spec.row_bytes), spec.row_bytes)

    def lanes(self, pixels: Buffer, scores: Buffer) -> Sequence[Lane]:
        lanes, streams = [], (self.stream, self._upload_stream)
        for _ in range(_LANES):
            lanes.append(CudaLane(self.driver, self.properties.index, *streams, pixels, scores))
            self.resources.callback(lanes[-1].close)
        return lanes

    def record(self, launch: Launch, name: str) -> Launch:
        return self.recorder.record(launch, name)

    def move_rows(self, target: Buffer, source: Buffer, moves: Moves) -> None:
        size = source.row_bytes
        runs = [*islice(_runs(moves), _MAX_COPIES + 1 if self._kernels else None)]
        if len(runs) <= _MAX_COPIES or not self._kernels:
            for to_row, from_row, count in runs:
                places = target.address + to_row * size, source.address + from_row * size
                self.driver.copy_on_device(*places, count * size, self.stream)
            return
        for start in range(0, len(moves), _ROWS_IN_A_KERNEL):
            some = moves[start : start + _ROWS_IN_A_KERNEL]
            table = np.zeros((_ROWS_IN_A_KERNEL, 2), np.uint16)
            table.flat[: 2 * len(some)] = [*chain.from_iterable(some)]
            arguments = target.address, source.address, size, table
            self._kernels.launch("move_rows", size, len(some), self.stream, *arguments)

    def synchronize(self) -> None:
        self.driver.synchronize(self.stream)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with self:
            # A device that has failed has no work in flight.
            with suppress(self.driver.error):
                self.synchronize()
                self.driver.synchronize(self._upload_stream)
            self.resources.close()
            self.driver.release()

    def _load_kernels(self) -> Kernels | None:
        """A driver for CUDA 12 cannot load the kernels, and must still serve."""
        try:
            return Kernels(self.properties, self.resources)
        except BackendError as error:
            log.debug("Rows are moved by one copy each: %s", error)
            return None


def gpu_buckets(max_batch: int) -> tuple[int, ...]:
    """Powers of two, then `max_batch`."""
    return (*(1 << power for power in range((max_batch - 1).bit_length())), max_batch)


def _runs(moves: Moves) -> Iterator[tuple[int, int, int]]:
    """Merges moves of adjacent rows, as (first target row, first source row, count)."""
    first = 0
    for end, (to_row, from_row) in enumerate(moves, 1):
        if end == len(moves) or moves[end] != (to_row + 1, from_row + 1):
            yield *moves[first], end - first
            first = end
