"""Rows in a GPU's memory, and the stream on which a chain's work is queued."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from dfbnet.engines.backends.devices.cuda_graphs import GraphRecorder
from dfbnet.engines.backends.devices.discovery import find_card, open_driver
from dfbnet.engines.bundle.manifest import TensorSpec
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.interfaces import Buffer, Launch
from dfbnet.engines.runtime.task import Scores


class CudaDevice:
    gpu: int | None
    clock = staticmethod(perf_counter)

    def __init__(self, index: int, only_buckets: Sequence[int] = ()) -> None:
        """TensorRT tunes each bucket on its own, so a trial saves minutes with `only_buckets`."""
        self._only_buckets = only_buckets
        self.driver = open_driver()
        self.card = find_card(self.driver, index)
        self.gpu = index
        self.name = f"cuda:{index} ({self.card.name})"
        self.arrays: dict[Buffer, NDArray[Any]] = {}
        # Whatever must be released while the context is current, last in first out.
        self.resources = ExitStack()
        self._closed = False
        with self:
            self.stream = self.driver.create_stream()
            self._side_stream = self.driver.create_stream()
        self.recorder = GraphRecorder(self.stream, self.resources)

    def __enter__(self) -> None:
        self.driver.push_context(self.card.index)

    def __exit__(self, *_: object) -> None:
        self.driver.pop_context()

    def buckets(self, max_batch: int) -> Sequence[int]:
        return self._only_buckets or gpu_buckets(max_batch)

    def allocate(self, spec: TensorSpec, rows: int, host_visible: bool = False) -> Buffer:
        size = rows * spec.row_bytes
        buffer = Buffer(spec, self.driver.allocate(size), spec.row_bytes)
        if host_visible:
            # Pinned, so that copies are queued on the stream and do not block the host.
            pinned = self.driver.allocate_pinned(size)
            self.arrays[buffer] = pinned.view(spec.dtype).reshape(rows, *spec.shape)
        return buffer

    def record(self, launch: Launch, name: str) -> Launch:
        return self.recorder.record(launch, name)

    def upload(self, buffer: Buffer, rows: Sequence[Pixels], first_row: int) -> None:
        # The last upload is over: every step ends in `download`, which waits for the stream.
        self._upload(buffer, rows, first_row, self.stream)

    def upload_aside(self, buffer: Buffer, rows: Sequence[Pixels], first_row: int) -> None:
        self._upload(buffer, rows, first_row, self._side_stream)

    def await_uploads_aside(self) -> None:
        self.driver.synchronize(self._side_stream)

    def download(self, buffer: Buffer, count: int) -> Scores:
        pinned = self.arrays[buffer][:count]
        self.driver.copy_to_host(pinned, buffer.address, self.stream)
        self.synchronize()
        return pinned

    def copy_rows(
        self, target: Buffer, to_row: int, source: Buffer, from_row: int, count: int
    ) -> None:
        self.driver.copy_on_device(
            target.address + to_row * target.row_bytes,
            source.address + from_row * source.row_bytes,
            count * source.row_bytes,
            self.stream,
        )

    def synchronize(self) -> None:
        self.driver.synchronize(self.stream)

    def is_idle(self) -> bool:
        return self.driver.is_idle(self.stream)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with self:
            # A device that has failed has no work in flight.
            with suppress(self.driver.error):
                self.synchronize()
                self.await_uploads_aside()
            self.resources.close()
            self.arrays.clear()
            self.driver.release()

    def _upload(self, buffer: Buffer, rows: Sequence[Pixels], first_row: int, stream: int) -> None:
        size = buffer.row_bytes
        pinned = self.arrays[buffer][first_row : first_row + len(rows)]
        # Not NumPy's own copy, which gives up the GIL for each row, and must wait to get it back.
        staging = pinned.reshape(-1).data
        for position, row in enumerate(rows):
            staging[position * size : (position + 1) * size] = row.ravel().data
        self.driver.copy_to_device(buffer.address + first_row * size, pinned, stream)


def gpu_buckets(max_batch: int) -> tuple[int, ...]:
    """Powers of two, then `max_batch`."""
    return (*(1 << power for power in range((max_batch - 1).bit_length())), max_batch)
