"""The shared memory in which a front end's pixels go to the owner, and their scores come back."""

import math
import os
from mmap import ALLOCATIONGRANULARITY, mmap

import numpy as np

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.task import Scores
from dfbnet.server.settings import Limits

_LARGEST_SLOT = 2**32


def memory_file(size: int) -> int:
    """It has no name, so no kill can leave it behind, and it takes no room in /dev/shm.

    Only the pages that are written take memory.
    """
    descriptor = os.memfd_create("dfbnet")
    os.ftruncate(descriptor, size)
    return descriptor


class Slots:
    """A slot holds one image's pixels, and then its scores.

    Its size is a power of two, and each size has a region of the file to itself. So both sides
    find a model's slots from its manifest alone, also after a reload has changed their size.
    """

    def __init__(self, limits: Limits, descriptor: int | None = None) -> None:
        # A request that is alone always fits.
        self.count = max(limits.max_queue, limits.max_images)
        self.descriptor = descriptor or memory_file(2 * self.count * _LARGEST_SLOT)
        self._regions: dict[int, mmap] = {}

    def arrays(self, manifest: Manifest) -> tuple[Pixels, Scores]:
        """Both have a row for each slot, in the same memory."""
        shape, classes = manifest.preprocessing.shape, len(manifest.labels)
        pixel_bytes, score_bytes = math.prod(shape), 4 * classes
        size = 1 << (max(pixel_bytes, score_bytes, ALLOCATIONGRANULARITY) - 1).bit_length()
        if size not in self._regions:
            length = self.count * size
            self._regions[size] = mmap(self.descriptor, length, offset=length)
        rows = np.frombuffer(self._regions[size], np.uint8).reshape(self.count, size)
        return rows[:, :pixel_bytes].reshape(-1, *shape), rows[:, :score_bytes].view(np.float32)

    def close(self) -> None:
        """A region goes with the last row that lies in it."""
        os.close(self.descriptor)
        self._regions.clear()
