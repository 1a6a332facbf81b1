"""Uploads the pixels of waiting rows while the GPU runs a step.

Staging and sending 32 photos takes about as long as a small branch takes to answer them. Done
between steps, it would leave the GPU idle for all that time.
"""

from collections import deque
from collections.abc import Callable, Sequence
from operator import is_
from typing import Protocol, TypeAlias

from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.interfaces import AsyncDevice, Buffer

# Rows to be ahead by. One long step must make up for the several short ones that follow it.
_AHEAD = 128
# The GPU is asked whether it has finished after each piece of this size.
_PIECE_BYTES = 512 << 10


class HasPixels(Protocol):
    pixels: Pixels


# Given `skip` and `count`: up to `count` waiting rows, in order, after the first `skip`.
Upcoming: TypeAlias = Callable[[int, int], Sequence[HasPixels]]


class Prefetcher:
    """A ring of rows on the device, in the order in which they will enter the first segment."""

    def __init__(self, device: AsyncDevice, target: Buffer, max_batch: int) -> None:
        self._device = device
        self._target = target
        # The rows that a step has just taken are still being read, so they need slots too.
        self._slots = _AHEAD + max_batch
        self._ring = device.allocate(target.spec, self._slots, host_visible=True)
        self._piece = max(1, _PIECE_BYTES // target.row_bytes)
        self._rows: deque[HasPixels] = deque()
        self._first_slot = 0

    def fill(self, upcoming: Upcoming) -> None:
        """Returns when the step is over, or there is nothing more to fetch."""
        while True:
            held = len(self._rows)
            slot = (self._first_slot + held) % self._slots
            rows = upcoming(held, min(self._piece, _AHEAD - held, self._slots - slot))
            if not rows or self._device.is_idle():
                return
            self._device.upload_aside(self._ring, [row.pixels for row in rows], slot)
            self._rows += rows

    def take(self, rows: Sequence[HasPixels]) -> int:
        """Moves the first of these rows into the target, and returns how many were here."""
        if not self._rows:
            return 0
        self._device.await_uploads_aside()
        if not rows or not all(map(is_, rows, self._rows)):
            # One was given up while it waited.
            self._rows.clear()
        count = min(len(rows), len(self._rows))
        moved = 0
        while moved < count:
            run = min(count - moved, self._slots - self._first_slot)
            self._device.copy_rows(self._target, moved, self._ring, self._first_slot, run)
            self._first_slot = (self._first_slot + run) % self._slots
            moved += run
        for _ in range(count):
            self._rows.popleft()
        return count
