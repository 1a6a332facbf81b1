"""Shared memory in which other processes leave decoded pixels."""

import ctypes
import mmap
import sys
from collections.abc import Callable

import numpy as np

from dfbnet.engines.images.pixels import Pixels


class PixelMemory(mmap.mmap):
    """It lasts and is reused, so it pays to pin it. A GPU then reads it where it lies."""

    unpin: Callable[[], None] | None = None

    def __del__(self) -> None:
        # Not by `weakref.finalize`, which `mmap` calls only after it has unmapped the memory.
        if self.unpin and not sys.is_finalizing():
            self.unpin()

    def array(self, shape: tuple[int, ...], offset: int = 0) -> Pixels:
        return np.ndarray(shape, np.uint8, self, offset)


def address_of(pixels: Pixels) -> int:
    """Of an `array`, or of a view of one. `pixels.ctypes.data` takes three times as long."""
    return ctypes.addressof(ctypes.c_char.from_buffer(pixels.data))


def memory_of(pixels: Pixels) -> PixelMemory | None:
    """Of an `array`, or of a view of one."""
    owner: object = pixels.base
    owner = owner.base if isinstance(owner, np.ndarray) else owner
    return owner if isinstance(owner, PixelMemory) and pixels.flags.c_contiguous else None
