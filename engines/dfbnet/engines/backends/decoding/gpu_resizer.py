"""Rotates, crops, pads and resizes decoded images, in two launches for a whole batch."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL.Image import Transpose

from dfbnet.engines.backends.decoding.codec import RgbImage
from dfbnet.engines.backends.devices.driver import Driver
from dfbnet.engines.backends.devices.kernels import Kernels
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.images.framing import fill_levels
from dfbnet.engines.images.jpeg import MAX_GPU_PIXELS, MAX_GPU_SIDE, Jpeg
from dfbnet.engines.images.resizing import is_opencv
from dfbnet.engines.images.taps import HEADER, Table, tables_for

# Whether a turn swaps the sides, and whether it then mirrors the upright image across, and down.
_TURNS = {
    None: (False, False, False),
    Transpose.FLIP_LEFT_RIGHT: (False, True, False),
    Transpose.FLIP_TOP_BOTTOM: (False, False, True),
    Transpose.ROTATE_180: (False, True, True),
    Transpose.TRANSPOSE: (True, False, False),
    Transpose.ROTATE_270: (True, True, False),
    Transpose.ROTATE_90: (True, False, True),
    Transpose.TRANSVERSE: (True, True, True),
}
# The size of `Resize` in kernels.cu, whose fields all have 64 bits.
_RESIZE_BYTES = 13 * 8
# For one batch: its `Resize`s with their tables, and its results between the two passes.
_TABLE_BYTES, _LINE_BYTES = 8 << 20, 64 << 20


class _ResizePlan(NamedTuple):
    """All that follows from an image's size and orientation."""

    width: int
    height: int
    across: Table
    down: Table
    # The lines of the upright image that the result reads.
    lines: range


class GpuResizer:
    """Create and use it with the CUDA context current."""

    def __init__(
        self, driver: Driver, kernels: Kernels, stream: int, preprocessing: Preprocessing
    ) -> None:
        self._driver, self._kernels, self._stream = driver, kernels, stream
        self._preprocessing = preprocessing
        height, width, channels = preprocessing.shape
        # OpenCV neither rounds nor clips between its passes.
        kept_bits = 6 if is_opencv(preprocessing.interpolation) else 0
        fill = (fill_levels(preprocessing) * 3)[:3]
        self._shared = np.array([width, height, channels, kept_bits, *fill], np.int64)
        self._line_bytes = 2 * width * channels
        self._max_lines = max(_LINE_BYTES // self._line_bytes, MAX_GPU_SIDE)
        self._lines = driver.allocate(self._max_lines * self._line_bytes)
        self._tables = driver.allocate(_TABLE_BYTES)
        self._staged = driver.allocate_pinned(_TABLE_BYTES)

    def batches(self, jpegs: Sequence[Jpeg]) -> Iterator[list[Jpeg]]:
        """The JPEGs in order, in batches that fit the buffers and the limit on decoded pixels."""
        batch, pixels, lines, tables = list[Jpeg](), 0, 0, 0
        for jpeg in jpegs:
            plan = self._plan(jpeg)
            size = _RESIZE_BYTES + plan.across.nbytes + plan.down.nbytes
            pixels, lines = pixels + jpeg.width * jpeg.height, lines + len(plan.lines)
            tables += size
            if pixels > MAX_GPU_PIXELS or lines > self._max_lines or tables > _TABLE_BYTES:
                yield batch
                batch, pixels, lines, tables = [], jpeg.width * jpeg.height, len(plan.lines), size
            batch.append(jpeg)
        if batch:
            yield batch

    def resize(self, batch: Sequence[tuple[Jpeg, RgbImage, int]]) -> None:
        """Queues each image's resize into the address beside it. The prior batch must be done."""
        end, line, longest = len(batch) * _RESIZE_BYTES, 0, 0
        staged: dict[int, tuple[Table, int]] = {}

        def address_of(table: Table) -> int:
            nonlocal end
            if id(table) not in staged:
                self._staged[end : end + table.nbytes] = table.ravel().view(np.uint8)
                staged[id(table)], end = (table, self._tables + end), end + table.nbytes
            return staged[id(table)][1]

        resizes = []
        for jpeg, image, target in batch:
            width, height, across, down, lines = self._plan(jpeg)
            resizes.append(
                (
                    *(*_upright(image, jpeg.turn, width, height), width, height),
                    *(address_of(across), address_of(down), _taps(across), _taps(down)),
                    *(self._lines + line * self._line_bytes, lines.start, len(lines), target),
                )
            )
            line, longest = line + len(lines), max(longest, len(lines))
        self._staged[: len(batch) * _RESIZE_BYTES].view(np.int64)[:] = np.ravel(resizes)
        self._driver.copy_to_device(self._tables, self._staged[:end], self._stream)
        height, width, channels = self._preprocessing.shape
        passes = {"resize_across": longest * width, "resize_down": height * width * channels}
        for name, count in passes.items():
            self._kernels.launch(name, count, len(batch), self._stream, self._tables, self._shared)

    def _plan(self, jpeg: Jpeg) -> _ResizePlan:
        return _plan(jpeg.width, jpeg.height, jpeg.turn, jpeg.reduction, self._preprocessing)


@lru_cache(maxsize=256)
def _plan(
    width: int, height: int, turn: Transpose | None, reduction: int, preprocessing: Preprocessing
) -> _ResizePlan:
    swaps, *mirrored = _TURNS[turn]
    width, height = (height, width) if swaps else (width, height)
    across, down = tables_for((width, height), preprocessing, reduction, tuple(mirrored))
    first, last = np.clip([down[0, 0], down[-1, 0] + _taps(down) - 1], 0, height - 1).tolist()
    return _ResizePlan(width, height, across, down, range(first, last + 1))


def _taps(table: Table) -> int:
    return int(table.shape[1]) - HEADER


def _upright(image: RgbImage, turn: Transpose | None, width: int, height: int) -> tuple[int, ...]:
    """The address of the upright image's top left pixel, and the steps across and down."""
    swaps, mirrors_across, mirrors_down = _TURNS[turn]
    origin = image.address
    across, down = (image.line_bytes, 3) if swaps else (3, image.line_bytes)
    if mirrors_across:
        origin, across = origin + (width - 1) * across, -across
    if mirrors_down:
        origin, down = origin + (height - 1) * down, -down
    return origin, across, down
