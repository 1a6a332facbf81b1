"""Takes rows that are still JPEG files through a GPU's decoder, and on to its chain."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import cast

from dfbnet.engines.errors import DfbnetError, ImageError
from dfbnet.engines.images.decoder_pool import DecoderPool
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.interfaces import JpegDecoder
from dfbnet.engines.runtime.row import ImageRow


class DecoderThread:
    """As in the chain, a batch is whatever arrived while the last one was decoded."""

    def __init__(
        self,
        decoder: JpegDecoder | None,
        on_cpu: Callable[[bytes], Pixels],
        forward: Callable[[Sequence[ImageRow]], None],
    ) -> None:
        """`on_cpu` is for the files that the decoder declines, or for all if there is none."""
        self._decoder, self._on_cpu, self._forward = decoder, on_cpu, forward
        self._cpus = DecoderPool()
        # When the batch that is being decoded began, by `monotonic`.
        self.batch_started: float | None = None
        self._rows = deque[ImageRow]()
        # False asks the thread to end.
        self._wake = SimpleQueue[bool]()
        self.thread = threading.Thread(target=self._work, name="dfbnet-gpu-decode", daemon=True)
        self.thread.start()

    def backlog(self) -> int:
        return len(self._rows)

    def submit(self, rows: Sequence[ImageRow]) -> None:
        for row in rows:
            (self.decode_on_cpu if row.cpu_only else self._rows.append)(row)
        if self._wake.empty():
            self._wake.put(True)

    def decode_on_cpu(self, row: ImageRow) -> None:
        jpeg = cast(Jpeg, row.pixels)
        # An audit outlives a cancelled request, whose memory then goes to another.
        content = bytes(jpeg.content) if row.withheld else jpeg.content
        decoding = self._cpus.decode(partial(self._cpu_pixels, row), [content])
        decoding.add_done_callback(partial(self._forward_from_cpu, row))

    def stop(self) -> None:
        """The thread ends once it has passed on the rows that were submitted."""
        self._wake.put(False)

    def _work(self) -> None:
        is_running, size = True, self._decoder.batch_size if self._decoder else 1
        while is_running:
            is_running = self._wake.get()
            while self._rows:
                self._decode([self._rows.popleft() for _ in range(min(size, len(self._rows)))])
        self._cpus.shutdown()

    def _decode(self, rows: list[ImageRow]) -> None:
        rows = [row for row in rows if not row.dropped()]
        jpegs = [cast(Jpeg, row.pixels) for row in rows]
        self.batch_started = monotonic()
        images = self._decoder.decode(jpegs) if self._decoder else [None] * len(jpegs)
        self.batch_started = None
        for row, image in zip(rows, images, strict=True):
            row.decoded = image
            if image is None:
                self.decode_on_cpu(row)
        self._forward([row for row, image in zip(rows, images, strict=True) if image])

    def _cpu_pixels(self, row: ImageRow, content: bytes) -> Pixels | None:
        return None if row.dropped() else self._on_cpu(content)

    def _forward_from_cpu(
        self, row: ImageRow, decoding: Future[list[Pixels | ImageError | None]]
    ) -> None:
        outcome = decoding.exception() or decoding.result()[0]
        if isinstance(outcome, DfbnetError):
            row.finish(outcome.bare())
        elif isinstance(outcome, BaseException):
            row.finish(DfbnetError(f"a decoder failed: {outcome}"))
        elif outcome is not None:
            row.pixels = outcome
            self._forward([row])
