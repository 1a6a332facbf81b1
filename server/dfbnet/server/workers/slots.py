"""The shared memory through which a worker's pixels go to the owner."""

import math
import os
import resource
from collections import defaultdict

from dfbnet.engines.errors import ShortageError
from dfbnet.engines.images.decoder_processes import memory_file
from dfbnet.engines.images.pixel_memory import PixelMemory
from dfbnet.engines.images.pixels import Pixels
from dfbnet.server.core.errors import OverloadedError
from dfbnet.server.settings import Limits


class Slots:
    """A slot holds one image's pixels or file, and is known by its offset in a file.

    The worker takes and frees slots. The file grows only as far as they need, since a limit on
    the size of files (`ulimit -f`) applies to this one too.
    """

    def __init__(self, limits: Limits, descriptor: int | None = None) -> None:
        # A single request always fits.
        self._capacity = max(limits.max_queue, limits.max_images)
        self.descriptor = descriptor or memory_file(0)
        self._memory: PixelMemory | None = None
        self._taken = self._end = self._size = 0
        # Free slots by size. Stacks, so that the same few pages are reused.
        self._free = defaultdict[int, list[int]](list)

    def pixels(self, slot: int, shape: tuple[int, ...]) -> Pixels:
        if self._memory is None or slot + math.prod(shape) > len(self._memory):
            self._memory = PixelMemory(self.descriptor, 0)
        return self._memory.array(shape, slot)

    def take(self, size: int) -> int:
        if self._taken == self._capacity:
            raise OverloadedError("the queue is full; try again shortly")
        if not (free := self._free[size]):
            if self._end + size > self._size:
                self._grow(self._end + size)
            free.append(self._end)
            self._end += size
        self._taken += 1
        return free.pop()

    def free(self, slot: int, size: int) -> None:
        self._taken -= 1
        self._free[size].append(slot)
        if not self._taken:
            # So that images of another size, as after a reload, can have the same pages.
            self._free.clear()
            self._end = 0

    def close(self) -> None:
        """The mapping stays until the last row in it is freed."""
        os.close(self.descriptor)
        self._memory = None

    def _grow(self, size: int) -> None:
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit == resource.RLIM_INFINITY:
            limit = 2 * size
        if size > limit:
            raise ShortageError(
                f"the images in flight need {size:,} bytes of shared memory, but files are "
                f"limited to {limit:,}; try again with fewer, or raise the server's `ulimit -f`"
            )
        # With spare capacity, so that the file is seldom mapped again.
        os.ftruncate(self.descriptor, grown := min(2 * size, limit))
        self._size = grown
