"""Scaling as `cv2.resize` does it, which but for `area` reads a few pixels and skips the rest.

OpenCV itself is no dependency: its builds overwrite one another, and its users have one already.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dfbnet.engines.images.resizing import Box, Size

# For each pixel along one side of the result: the pixels that it reads, and their weights.
Taps: TypeAlias = tuple[NDArray[np.intp], NDArray[Any]]

PREFIX = "opencv-"
# Its linear weights are whole numbers, out of this.
LINEAR_ONE = 2048


def resize_as_opencv(image: Image.Image, size: Size, method: str, kept: Box) -> Image.Image:
    """Only the box `kept` of the result is computed."""
    left, top, right, bottom = kept
    x_scale, y_scale = (1 / (new / old) for new, old in zip(size, image.size, strict=True))
    taps = taps_for(method, grows=min(x_scale, y_scale) < 1)
    columns, across = taps(np.arange(left, right), x_scale)
    rows, down = taps(np.arange(top, bottom), y_scale)
    columns, rows = columns.clip(0, image.width - 1), rows.clip(0, image.height - 1)

    pixels = np.asarray(image).reshape(image.height, -1)
    # A row is one run of bytes, in which each channel is a column of its own.
    channels = pixels.shape[1] // image.width
    columns = (columns[:, None] * channels + np.arange(channels)[:, None]).reshape(
        -1, columns.shape[1]
    )
    across = across.repeat(channels, axis=0)
    if across.dtype.kind == "i":
        # Its own integer arithmetic, to the last bit.
        lines = (_weighted(pixels[own], columns, across) >> 4 for own in rows.T)
        parts = (line * own[:, None] >> 16 for line, own in zip(lines, down.T, strict=True))
        result: Any = (sum(parts) + 2) >> 2
    else:
        mixed = sum(pixels[own] * by[:, None] for own, by in zip(rows.T, down.T, strict=True))
        result = _weighted(mixed, columns, across).round().clip(0, 255)
    return Image.frombytes(image.mode, (right - left, bottom - top), result.astype(np.uint8, "C"))


def taps_for(method: str, grows: bool) -> Callable[[NDArray[np.intp], float], Taps]:
    """From places in the result and the scale, to their taps. Either side may be what `grows`."""
    taps = _TAPS[method.removeprefix(PREFIX)]
    return _enlarged_area if taps is _area and grows else taps


def _weighted(lines: Any, columns: NDArray[np.intp], weights: NDArray[Any]) -> Any:
    return sum(lines.take(own, 1) * by for own, by in zip(columns.T, weights.T.copy(), strict=True))


def _around(places: NDArray[np.intp], scale: float, count: int) -> Taps:
    """The `count` pixels nearest to each centre, and their distances from it."""
    centres = ((places + 0.5) * scale - 0.5).astype(np.float32)[:, None]
    nearest = np.floor(centres) + np.arange(count, dtype=np.float32) - (count // 2 - 1)
    return nearest.astype(np.intp), abs(nearest - centres)


def _nearest(places: NDArray[np.intp], scale: float) -> Taps:
    return (places * scale).astype(np.intp)[:, None], np.ones((len(places), 1), np.float32)


def _linear(places: NDArray[np.intp], scale: float) -> Taps:
    pixels, distances = _around(places, scale, 2)
    return pixels, ((1 - distances) * LINEAR_ONE).round().astype(np.int32)


def _cubic(places: NDArray[np.intp], scale: float) -> Taps:
    pixels, x = _around(places, scale, 4)
    # Keys' kernel, as in PyTorch. Pillow has -0.5.
    a = -0.75
    return pixels, np.where(x <= 1, ((a + 2) * x - a - 3) * x * x + 1, a * (x - 1) * (x - 2) ** 2)


def _lanczos4(places: NDArray[np.intp], scale: float) -> Taps:
    pixels, x = _around(places, scale, 8)
    weights = np.sinc(x) * np.sinc(x / 4)
    return pixels, weights / weights.sum(axis=1, keepdims=True)


def _area(places: NDArray[np.intp], scale: float) -> Taps:
    starts = places[:, None] * scale
    pixels = starts.astype(np.intp) + np.arange(math.ceil(scale) + 1)
    covered = np.minimum(pixels + 1, starts + scale) - np.maximum(pixels, starts)
    return pixels, (covered.clip(0) / scale).astype(np.float32)


def _enlarged_area(places: NDArray[np.intp], scale: float) -> Taps:
    """What `area` turns into, on both sides, once either grows."""
    first = (places * scale).astype(np.intp)
    share = (places + 1 - (first + 1) / scale).astype(np.float32).clip(0) % 1
    weights = (np.stack([1 - share, share], axis=1) * LINEAR_ONE).round().astype(np.int32)
    return first[:, None] + np.arange(2), weights


_TAPS: dict[str, Callable[[NDArray[np.intp], float], Taps]] = {
    "nearest": _nearest,
    "linear": _linear,
    "cubic": _cubic,
    "area": _area,
    "lanczos4": _lanczos4,
}
