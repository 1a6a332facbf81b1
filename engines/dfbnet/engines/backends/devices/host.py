"""Rows in the CPU's memory."""

import mmap
from collections.abc import Sequence
from time import thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.manifest import TensorSpec
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.interfaces import Buffer, Lane, Launch, Moves
from dfbnet.engines.runtime.task import Scores


class HostDevice:
    name = "cpu"
    gpu: int | None = None
    # The calling thread takes part in every operator, and its clock stops while it is descheduled.
    clock = staticmethod(thread_time)

    def __init__(self, threads: int | None = None) -> None:
        # The other half is left to decoding and HTTP.
        self.threads = threads or max(1, usable_cores() // 2)
        self.arrays: dict[Buffer, NDArray[Any]] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def buckets(self, max_batch: int, largest: int) -> Sequence[int]:
        # A CPU pays for every row, so nothing is padded.
        return tuple(range(1, largest + 1))

    def allocate(self, spec: TensorSpec, rows: int) -> Buffer:
        # On a page's boundary, as shared memory is. NumPy's own arrays begin 16 bytes past one, and
        # some AMD cores copy three times as slowly between addresses that are so nearly aligned.
        memory = np.empty((size := rows * spec.row_bytes) + mmap.PAGESIZE, np.uint8)
        start = -memory.ctypes.data % mmap.PAGESIZE
        array = memory[start : start + size].view(spec.dtype).reshape(rows, *spec.shape)
        buffer = Buffer(spec, rows, array.ctypes.data, spec.row_bytes)
        self.arrays[buffer] = array
        return buffer

    def lanes(self, pixels: Buffer, scores: Buffer) -> Sequence[Lane]:
        # A launch returns only when it is done, so there is never a second in flight.
        return [_HostLane(self.arrays[pixels], self.arrays[scores])]

    def record(self, launch: Launch, name: str) -> Launch:
        return launch

    def move_rows(self, target: Buffer, source: Buffer, moves: Moves) -> None:
        to_rows, from_rows = self.arrays[target], self.arrays[source]
        for to_row, from_row in moves:
            to_rows[to_row] = from_rows[from_row]

    def close(self) -> None:
        self.arrays.clear()


class _HostLane:
    def __init__(self, pixels: Pixels, scores: Scores) -> None:
        self._pixels, self._scores, self._count = pixels, scores, 0

    def upload(self, rows: Sequence[Pixels], overlap: bool) -> None:
        for position, row in enumerate(rows):
            self._pixels[position] = row

    def download(self, count: int) -> None:
        self._count = count

    def mark(self) -> None:
        pass

    def wait(self) -> Scores:
        return self._scores[: self._count]
