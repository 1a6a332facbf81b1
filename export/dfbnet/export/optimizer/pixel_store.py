"""The sample's pixels, decoded once for the model, every candidate and every pass of training."""

import logging
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.images.decoder_pool import DecoderPool
from dfbnet.engines.images.pixels import Pixels
from dfbnet.models.dataset import Images

log = logging.getLogger(__name__)

# Over 100,000 images of 224 pixels. The store also leaves half of the disk's free space alone.
_MOST_BYTES = 16 * 2**30


class PixelStore:
    """Keeps the first images that fit, which are the ones that the search comes back to.

    Its file has no name, so the images stay private, and are gone however the process ends.
    The file is not mapped: on a full disk, a write to a memory map kills the process.
    """

    def __init__(self, images: Images, folder: Path) -> None:
        self._images = images
        self._image_bytes = math.prod(images.preprocessing.shape)
        self._capacity = min(_MOST_BYTES, shutil.disk_usage(folder).free // 2) // self._image_bytes
        self._stored: set[int] = set()
        self._file = TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._decoders = DecoderPool(usable_cores())

    def read(self, numbers: Sequence[int]) -> Pixels:
        """uint8 NHWC."""
        missing = [number for number in dict.fromkeys(numbers) if number not in self._stored]
        decoded = dict(zip(missing, self._decoders.map(self._images.pixels, missing), strict=True))
        batch = np.empty((len(numbers), *self._images.preprocessing.shape), np.uint8)
        for row, number in zip(batch, numbers, strict=True):
            if number in decoded:
                row[:] = decoded[number]
            else:
                self._file.seek(number * self._image_bytes)
                self._file.readinto(row.data)
        for number, pixels in decoded.items():
            if number < self._capacity:
                self._store(number, pixels)
        return batch

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self._file.close()

    def _store(self, number: int, pixels: Pixels) -> None:
        try:
            self._file.seek(number * self._image_bytes)
            if self._file.write(pixels.tobytes()) == self._image_bytes:
                self._stored.add(number)
        except OSError as error:
            log.info("No more decoded images are kept, so the search is slower: %s", error.strerror)
            self._capacity = 0
