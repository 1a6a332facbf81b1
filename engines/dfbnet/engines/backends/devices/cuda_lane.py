"""One launch's GPU transfers: pinned memory for its pixels and scores, and two events."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from dfbnet.engines.backends.devices.driver import Driver
from dfbnet.engines.backends.devices.pinning import pinned_address
from dfbnet.engines.images.pixel_memory import address_of, memory_of
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.interfaces import Buffer
from dfbnet.engines.runtime.task import Scores

# In bytes. A smaller row is copied in less time than a call of the driver takes.
_WORTH_A_CALL = 32 << 10


class CudaLane:
    def __init__(
        self,
        driver: Driver,
        gpu: int,
        stream: int,
        upload_stream: int,
        pixels: Buffer,
        scores: Buffer,
    ) -> None:
        self._driver, self._stream, self._upload_stream = driver, stream, upload_stream
        self._gpu, self._pixels, self._scores = gpu, pixels, scores
        # Pinned, so that copies are queued on a stream and do not block the host.
        self._staged = driver.allocate_pinned(pixels.rows * pixels.row_bytes)
        pinned = driver.allocate_pinned(scores.rows * scores.row_bytes)
        self._all_scores = pinned.view(np.float32).reshape(scores.rows, *scores.spec.shape)
        self._downloaded = self._all_scores[:0]
        # For pixels that are uploaded while an earlier launch still reads the segment's input.
        self._landing = driver.allocate(pixels.rows * pixels.row_bytes)
        self._landed, self._done = driver.create_event(), driver.create_event()
        self._is_marked = False

    def upload(self, rows: Sequence[Pixels], overlap: bool) -> None:
        driver, end = self._driver, 0
        target = self._landing if overlap else self._pixels.address
        for source in self._sources(rows):
            driver.copy_to_device(
                target + end, source, self._upload_stream if overlap else self._stream
            )
            end += source.size
        if overlap:
            driver.record_event(self._landed, self._upload_stream)
            driver.queue_wait(self._stream, self._landed)
            driver.copy_on_device(self._pixels.address, self._landing, end, self._stream)

    def download(self, count: int) -> None:
        self._downloaded, self._is_marked = self._all_scores[:count], False
        self._driver.copy_to_host(self._downloaded, self._scores.address, self._stream)

    def mark(self) -> None:
        self._driver.record_event(self._done, self._stream)
        self._is_marked = True

    def wait(self) -> Scores:
        if self._is_marked:
            # The GPU has more to do, so this thread can sleep, and leave its core to the decoders.
            self._driver.await_event(self._done)
        else:
            self._driver.synchronize(self._stream)
        return self._downloaded

    def close(self) -> None:
        """pycuda frees pinned memory with its last reference."""
        del self._staged, self._all_scores, self._downloaded

    def _sources(self, rows: Sequence[Pixels]) -> list[Pixels]:
        """Pinned bytes that make up these rows, in as few contiguous pieces as possible."""
        size, sources, done = self._pixels.row_bytes, [], 0
        for memory, group in groupby(rows, memory_of) if size >= _WORTH_A_CALL else [(None, rows)]:
            some = [*group]
            if memory is not None and (address := pinned_address(memory, self._gpu)):
                starts = [address_of(row) - address for row in some]
                cuts = [n for n in range(1, len(some)) if starts[n] != starts[n - 1] + size]
                for first, end in pairwise([0, *cuts, len(some)]):
                    sources.append(memory.array(((end - first) * size,), starts[first]))
            else:
                sources.append(staged := self._staged[done * size : (done + len(some)) * size])
                # Not NumPy's own copy, which gives up the GIL, and must wait to get it back.
                view = staged.data
                for position, row in enumerate(some):
                    view[position * size : (position + 1) * size] = row.ravel().data
            done += len(some)
        return sources
