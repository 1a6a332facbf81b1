"""JPEG files to rows of pixels in a GPU's memory, on a stream of its own beside the chain's."""

import logging
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np

from dfbnet.engines.backends.decoding.codec import Codec, codec_name
from dfbnet.engines.backends.decoding.gpu_resizer import GpuResizer
from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.discovery import open_driver
from dfbnet.engines.backends.devices.kernels import Kernels
from dfbnet.engines.bundle.manifest import TensorSpec
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import first_line
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.interfaces import Buffer, DeviceImage

log = logging.getLogger(__name__)

# Limits on the decoded images that wait for the first segment.
_MAX_ROWS, _MAX_BYTES = 512, 128 << 20


class GpuDecoder:
    """Closed with its device, if not before."""

    def __init__(self, device: CudaDevice, preprocessing: Preprocessing) -> None:
        self._device = device
        spec = TensorSpec(name="pixels", dtype="uint8", shape=preprocessing.shape)
        rows = max(8, min(_MAX_ROWS, _MAX_BYTES // spec.row_bytes))
        # So that the chain can hold some batches while the next is decoded.
        self.batch_size = rows // 4
        self._free = SimpleQueue[int]()
        for row in range(rows):
            self._free.put(row)
        self._lock, self._taking_rows = threading.Lock(), threading.Lock()
        self.decoded = self.declined = 0
        self._has_failed = False
        with device, ExitStack() as owned:
            # Its own driver object, so that the decoder's memory can be freed before the chain's.
            self._driver = driver = open_driver()
            owned.callback(driver.release)
            self._stream, self._done = driver.create_stream(), driver.create_event()
            self._buffer = Buffer(
                spec, rows, driver.allocate(rows * spec.row_bytes), spec.row_bytes
            )
            self._steps: tuple[Codec, GpuResizer] | None = (
                Codec(device.properties),
                GpuResizer(driver, Kernels(device.properties, owned), self._stream, preprocessing),
            )
            self._read_back = driver.allocate_pinned(spec.row_bytes)
            self._owned = owned.pop_all()
        self.name = codec_name()
        device.resources.callback(self.close)

    @property
    def codec(self) -> Codec:
        assert self._steps
        return self._steps[0]

    def decode(self, jpegs: Sequence[Jpeg]) -> list[DeviceImage | None]:
        assert len(jpegs) <= self._buffer.rows, "it would wait for rows that it holds itself"
        # Rows are taken outside `_lock`, which closing the chain needs in order to free them. And
        # by one thread at a time, or several could deadlock, each holding part of what it needs.
        with self._taking_rows:
            rows = [DeviceImage(self._buffer, self._free.get(), self._free.put) for _ in jpegs]
        done: list[bool] = []
        try:
            with self._lock:
                if self._steps:
                    with self._device:
                        for batch in self._steps[1].batches(jpegs):
                            done += self._decode(*self._steps, batch, rows[len(done) :])
        except Exception as error:  # Such as a full GPU. The CPU decodes these instead.
            level = logging.DEBUG if self._has_failed else logging.WARNING
            log.log(level, "The GPU's decoder failed, so the CPU takes over: %s", first_line(error))
            self._has_failed = True
        images: list[DeviceImage | None] = [None] * len(rows)
        for place, row in enumerate(rows):
            if place < len(done) and done[place]:
                images[place] = row
            else:
                row.free()
        with self._lock:
            self.decoded += sum(done)
            self.declined += len(rows) - sum(done)
        return images

    def read(self, image: DeviceImage) -> Pixels:
        """Copies an image's pixels to the host, for a check, and frees its row."""
        with self._device:
            self._driver.copy_to_host(self._read_back, self._address(image), self._stream)
            self._driver.synchronize(self._stream)
        image.free()
        return np.array(self._read_back).reshape(self._buffer.spec.shape)

    def close(self) -> None:
        with self._lock, self._device:
            # pycuda frees pinned memory with its last reference, for which it needs the context.
            self._steps, self._read_back = None, np.empty(0, np.uint8)
            self._owned.close()

    def _decode(
        self, codec: Codec, resizer: GpuResizer, batch: list[Jpeg], rows: list[DeviceImage]
    ) -> list[bool]:
        images = codec.decode(batch, self._stream)
        jobs = zip(batch, images, map(self._address, rows), strict=False)
        try:
            if taken := [(jpeg, image, target) for jpeg, image, target in jobs if image]:
                resizer.resize(taken)
        finally:
            # The chain's stream then needs no event, and this thread sleeps meanwhile.
            self._driver.record_event(self._done, self._stream)
            self._driver.await_event(self._done)
        return [image is not None for image in images]

    def _address(self, image: DeviceImage) -> int:
        return self._buffer.address + image.row * self._buffer.row_bytes
