"""A model's resizing as tables of filter weights (taps), which two GPU kernels can apply.

The result equals Pillow's exactly, and is within one level of OpenCV's. The width is always resized
first, as in `resize_quickly`; Pillow may resize a tall image's height first.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.model_metadata import Interpolation, Preprocessing
from dfbnet.engines.images.framing import frame, size_of
from dfbnet.engines.images.resizing import Size, is_opencv

# A row for each output pixel along one side: the first input pixel that it reads; the weight of the
# padding; and the weights of that pixel and the following ones.
Table: TypeAlias = NDArray[np.int32]
_Floats: TypeAlias = NDArray[np.float64]
_Places: TypeAlias = NDArray[np.intp]
# The first input pixel of each output pixel, and its weights.
_Taps: TypeAlias = tuple[_Places, _Floats]

# The columns of a table before its pixels' weights.
HEADER = 2
# Weights are fixed-point, as in Pillow and kernels.cu.
_ONE = 1 << 22


def _cubic(x: _Floats, a: float) -> _Floats:
    """Keys' kernel."""
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)


# Each filter's radius, and its weight at a distance within that radius.
_FILTERS: dict[str, tuple[int, Callable[[_Floats], _Floats]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, lambda x: _cubic(x, -0.5)),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "opencv-linear": (1, lambda x: 1 - x),
    "opencv-cubic": (2, lambda x: _cubic(x, -0.75)),
    "opencv-lanczos4": (4, lambda x: np.sinc(x) * np.sinc(x / 4)),
}


class _Side(NamedTuple):
    """Of the `window`, the span `part` is resized to `scaled`; only `kept` is computed.

    All of the window outside `crop` is padding, and so is all of `kept` outside `scaled`.
    """

    crop: range
    window: range
    part: tuple[float, float]
    scaled: int
    kept: range


def tables_for(
    image: Size,
    preprocessing: Preprocessing,
    reduction: int = 1,
    mirrored: tuple[bool, ...] = (False,) * 2,
) -> list[Table]:
    """The horizontal and the vertical table, for an upright image.

    The image is first reduced by averaging blocks, as in libjpeg. The blocks begin at the stored
    top left corner, and so at the far end of a `mirrored` side.
    """
    reduced = -(-image[0] // reduction), -(-image[1] // reduction)
    crop, window, size, kept, part = frame(reduced, preprocessing)
    part = part or (0, 0, *size_of(window))
    grows = any(new > old for new, old in zip(size, size_of(window), strict=True))
    return [
        _table(
            _Side(
                range(*crop[n::2]),
                range(*window[n::2]),
                (part[n], part[n + 2]),
                size[n],
                range(*kept[n::2]),
            ),
            *(preprocessing.interpolation, grows, reduction, mirrored[n] * (-image[n] % reduction)),
        )
        for n in (0, 1)
    ]


@lru_cache(maxsize=1024)
def _table(side: _Side, method: Interpolation, grows: bool, reduction: int, overhang: int) -> Table:
    kept = np.arange(side.kept.start, side.kept.stop)
    places = kept.clip(0, side.scaled - 1)
    first, weights = (
        _as_opencv(side, places, method, grows)
        if is_opencv(method)
        else _as_pillow(side, places, method)
    )
    weights = weights * (_ONE / reduction)
    rounded, first = np.trunc(weights + np.copysign(0.5, weights)), first + side.window.start
    pixels = first[:, None] + np.arange(weights.shape[1])
    is_inside = (pixels >= side.crop.start) & (pixels < side.crop.stop) & (places == kept)[:, None]
    padding = (rounded * ~is_inside).sum(axis=1) * reduction
    own = (rounded * is_inside).repeat(reduction, axis=1)
    return np.column_stack([first * reduction - overhang, padding, own]).astype(np.int32)


def _as_pillow(side: _Side, places: _Places, method: str) -> _Taps:
    # Pillow holds a box in single precision.
    start, end = np.array(side.part, np.float32)
    scale = float(end - start) / side.scaled
    if method == "nearest":
        # Step by step, so that the rounding errors add up as they do in Pillow.
        steps = np.cumsum([float(start) + scale / 2, *[scale] * places[-1]])
        return steps[places].astype(np.intp), np.ones((len(places), 1))
    (radius, weight_at), stretch = _FILTERS[method], max(scale, 1)
    centres = float(start) + (places + 0.5) * scale
    first = np.maximum(centres - radius * stretch + 0.5, 0).astype(np.intp)
    pixels = first[:, None] + np.arange(math.ceil(2 * radius * stretch) + 1)
    distances = abs((pixels - centres[:, None] + 0.5) * (1 / stretch))
    weights = np.where((distances < radius) & (pixels < len(side.window)), weight_at(distances), 0)
    return first, weights / weights.sum(axis=1, keepdims=True)


def _as_opencv(side: _Side, places: _Places, method: str, grows: bool) -> _Taps:
    """OpenCV does not widen a filter as it shrinks. `grows` is true if either side is enlarged."""
    start, end = map(int, side.part)
    # A double reciprocal, which rounds as OpenCV's does.
    scale, places = 1 / (side.scaled / (end - start)), places[:, None]
    first = (places * scale).astype(np.intp)
    weights: _Floats
    if method == "opencv-nearest":
        weights = np.ones(first.shape)
    elif method == "opencv-area" and grows:
        share = (places + 1 - (first + 1) / scale).astype(np.float32).clip(0) % 1
        weights = np.hstack([1 - share, share])
    elif method == "opencv-area":
        pixels, low = first + np.arange(math.ceil(scale) + 1), places * scale
        weights = (np.minimum(pixels + 1, low + scale) - np.maximum(pixels, low)).clip(0)
    else:
        radius, weight_at = _FILTERS[method]
        centres = ((places + 0.5) * scale - 0.5).astype(np.float32)
        first = np.floor(centres).astype(np.intp) - radius + 1
        weights = weight_at(abs(first + np.arange(2 * radius) - centres))
    # Beyond an edge, OpenCV repeats the edge's pixel, which so gets those weights.
    pixels = (first + np.arange(weights.shape[1])).clip(0, end - start - 1)
    folded = np.zeros(weights.shape)
    np.add.at(folded, (np.arange(len(pixels))[:, None], pixels - pixels[:, :1]), weights)
    return start + pixels[:, 0], folded / folded.sum(axis=1, keepdims=True)
