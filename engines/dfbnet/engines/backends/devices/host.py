"""Rows in the CPU's memory."""

from collections.abc import Sequence
from time import thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.manifest import TensorSpec
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.interfaces import Buffer, Launch
from dfbnet.engines.runtime.task import Scores


class HostDevice:
    name = "cpu"
    gpu: int | None = None
    # The caller takes part in every operator, and its clock stops while others have its core.
    clock = staticmethod(thread_time)

    def __init__(self, threads: int | None = None) -> None:
        # The other half is left to decoding and HTTP.
        self.threads = threads or max(1, usable_cores() // 2)
        self.arrays: dict[Buffer, NDArray[Any]] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def buckets(self, max_batch: int) -> Sequence[int]:
        # A CPU pays for every row, so nothing is padded.
        return tuple(range(1, max_batch + 1))

    def allocate(self, spec: TensorSpec, rows: int, host_visible: bool = False) -> Buffer:
        array = np.empty((rows, *spec.shape), spec.dtype)
        buffer = Buffer(spec, array.ctypes.data, spec.row_bytes)
        self.arrays[buffer] = array
        return buffer

    def record(self, launch: Launch, name: str) -> Launch:
        return launch

    def upload(self, buffer: Buffer, rows: Sequence[Pixels], first_row: int) -> None:
        array = self.arrays[buffer]
        for position, row in enumerate(rows, first_row):
            array[position] = row

    def download(self, buffer: Buffer, count: int) -> Scores:
        return self.arrays[buffer][:count]

    def copy_rows(
        self, target: Buffer, to_row: int, source: Buffer, from_row: int, count: int
    ) -> None:
        rows = self.arrays[source][from_row : from_row + count]
        self.arrays[target][to_row : to_row + count] = rows

    def close(self) -> None:
        self.arrays.clear()
