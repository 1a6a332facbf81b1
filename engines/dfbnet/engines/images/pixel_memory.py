"""Shared memory in which other processes leave decoded pixels."""

import ctypes
import mmap
import sys
from collections.abc import Callable

import numpy as np

from dfbnet.engines.images.pixels import Pixels


class PixelMemory(mmap.mmap):
    """Long-lived and reused, so worth pinning: a GPU then reads the pixels in place."""

    unpin: Callable[[], None] | None = None

    def __del__(self) -> None:
        # Not by `weakref.finalize`, which `mmap` calls only after it has unmapped the memory.
        if self.unpin and not sys.is_finalizing():
            self.unpin()

    def array(self, shape: tuple[int, ...], offset: int = 0) -> Pixels:
        return np.ndarray(shape, np.uint8, self, offset)


def address_of(pixels: Pixels) -> int:
    """For a `PixelMemory.array` or a view of one. `pixels.ctypes.data` is three times slower."""
    return ctypes.addressof(ctypes.c_char.from_buffer(pixels.data))


def memory_of(pixels: Pixels) -> PixelMemory | None:
    """The memory behind a `PixelMemory.array`, or behind a contiguous view of one."""
    owner: object = pixels.base
    owner = owner.base if isinstance(owner, np.ndarray) else owner
    return owner if isinstance(owner, PixelMemory) and pixels.flags.c_contiguous else None
