"""The shared memory in which a worker's pixels go to the owner."""

import math
import os
from mmap import ALLOCATIONGRANULARITY, mmap

import numpy as np

from dfbnet.engines.images.decoder_processes import memory_file
from dfbnet.engines.images.pixels import Pixels
from dfbnet.server.core.errors import OverloadedError
from dfbnet.server.settings import Limits

_LARGEST_SLOT = 2**32


class Slots:
    """A slot holds one image's pixels.

    Its size is a power of two, and each size has a region of the file to itself. So both sides
    find a model's slots from the shape of its images alone, also after a reload has changed that.
    """

    def __init__(self, limits: Limits, descriptor: int | None = None) -> None:
        # A request that is alone always fits.
        self._count = max(limits.max_queue, limits.max_images)
        self.descriptor = descriptor or memory_file(2 * self._count * _LARGEST_SLOT)
        # The worker's. A stack, so that the same few pages are used again and again.
        self._free = list(reversed(range(self._count)))
        self._arrays: dict[tuple[int, ...], Pixels] = {}

    def pixels(self, shape: tuple[int, ...]) -> Pixels:
        """An image of this shape for each slot."""
        if shape not in self._arrays:
            used = math.prod(shape)
            length = self._count << (max(used, ALLOCATIONGRANULARITY) - 1).bit_length()
            region = np.frombuffer(mmap(self.descriptor, length, offset=length), np.uint8)
            self._arrays[shape] = region.reshape(self._count, -1)[:, :used].reshape(-1, *shape)
        return self._arrays[shape]

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            raise OverloadedError("the queue is full; try again shortly")
        return [self._free.pop() for _ in range(count)]

    def free(self, slots: list[int]) -> None:
        self._free += slots

    def close(self) -> None:
        """A region goes with the last row that lies in it."""
        os.close(self.descriptor)
        self._arrays.clear()
