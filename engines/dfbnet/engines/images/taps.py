"""A recipe's resizing as tables of weights, which one pair of GPU kernels can apply.

With Pillow's filters the result is Pillow's to the last bit, and with OpenCV's within a level.
The width is always scaled first, as in `resize_quickly`. Pillow may not, for a tall image.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.model_metadata import Interpolation, Preprocessing
from dfbnet.engines.images.framing import frame
from dfbnet.engines.images.opencv_resizing import LINEAR_ONE, PREFIX, taps_for
from dfbnet.engines.images.resizing import Size

# For each pixel along one side of the result: the first pixel that it reads, and then the weights
# of that and the following ones. A pixel beyond an edge is the one at the edge.
Table: TypeAlias = NDArray[np.int32]
_Floats: TypeAlias = NDArray[np.float64]

# Weights are whole numbers out of this, as in Pillow and kernels.cu.
_ONE = 1 << 22


def _bicubic(x: _Floats) -> _Floats:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# Each filter's reach, and its weight at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[_Floats], _Floats]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


class _Side(NamedTuple):
    """Of `length` pixels, the span `part` is scaled to `scaled`, of which `kept` is computed."""

    length: int
    part: tuple[float, float]
    scaled: int
    kept: range


def tables_for(
    image: Size,
    preprocessing: Preprocessing,
    reduction: int = 1,
    mirrored: tuple[bool, ...] = (False,) * 2,
) -> list[Table]:
    """Across and down, for an upright image that is first reduced by averaging, as libjpeg would.

    Its blocks begin at the stored top left corner, and so at the far end of a `mirrored` side.
    """
    reduced = -(-image[0] // reduction), -(-image[1] // reduction)
    size, kept, part = frame(reduced, preprocessing)
    part = part or (0, 0, *reduced)
    grows = size[0] > reduced[0] or size[1] > reduced[1]
    return [
        _table(
            _Side(reduced[n], (part[n], part[n + 2]), size[n], range(kept[n], kept[n + 2])),
            *(preprocessing.interpolation, grows, reduction, mirrored[n] * (-image[n] % reduction)),
        )
        for n in (0, 1)
    ]


@lru_cache(maxsize=1024)
def _table(side: _Side, method: Interpolation, grows: bool, reduction: int, overhang: int) -> Table:
    if method.startswith(PREFIX):
        scale = 1 / (side.scaled / side.length)
        pixels, weights = taps_for(method, grows)(np.array(side.kept), scale)
        first, weights = pixels[:, 0], weights / (LINEAR_ONE if weights.dtype.kind == "i" else 1)
    else:
        first, weights = _as_pillow(side, method)
    weights = weights.repeat(reduction, axis=1) * (_ONE / reduction)
    rounded = np.trunc(weights + np.copysign(0.5, weights))
    return np.column_stack([first * reduction - overhang, rounded]).astype(np.int32)


def _as_pillow(side: _Side, method: str) -> tuple[NDArray[np.intp], _Floats]:
    # Pillow holds a box in single precision.
    start, end = np.array(side.part, np.float32)
    scale, places = float(end - start) / side.scaled, np.array(side.kept)
    if method == "nearest":
        # Step by step, so that the rounding errors add up as they do in Pillow.
        steps = np.cumsum([float(start) + scale / 2, *[scale] * (side.kept.stop - 1)])
        return steps[places].astype(np.intp), np.ones((len(places), 1))
    (reach, weight_at), stretch = _FILTERS[method], max(scale, 1)
    centres = float(start) + (places + 0.5) * scale
    first = np.maximum(centres - reach * stretch + 0.5, 0).astype(np.intp)
    pixels = first[:, None] + np.arange(math.ceil(2 * reach * stretch) + 1)
    distances = abs((pixels - centres[:, None] + 0.5) * (1 / stretch))
    weights = np.where((distances < reach) & (pixels < side.length), weight_at(distances), 0)
    return first, weights / weights.sum(axis=1, keepdims=True)
