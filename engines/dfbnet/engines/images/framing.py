"""Which part of an image a recipe keeps, and at what scale. The CPU and the GPU both ask here."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dfbnet.engines.bundle.model_metadata import Preprocessing, Rounding
from dfbnet.engines.images.opencv_resizing import PREFIX
from dfbnet.engines.images.resizing import Box, Size

_LONGEST_ASPECT = 8
# With this many decoded pixels left for each one that is kept, the result hardly differs.
_DRAFT_MARGIN = 3
_ROUND: dict[Rounding, Callable[[float], int]] = {"nearest": round, "down": int}


class Framing(NamedTuple):
    """The image, or its `part`, is scaled to `size`, and the box `kept` of that is the result."""

    size: Size
    kept: Box
    part: tuple[float, float, float, float] | None = None


def frame(image: Size, preprocessing: Preprocessing) -> Framing:
    """As torchvision's Resize and CenterCrop, to the last bit."""
    cut, (width, height) = preprocessing.cut[::-1], _scaled_size(image, preprocessing)
    whole = _ROUND[preprocessing.crop_rounding]
    left, top = whole((width - cut[0]) / 2), whole((height - cut[1]) / 2)
    kept = (left, top, left + cut[0], top + cut[1])
    if preprocessing.interpolation.startswith(PREFIX):
        return Framing((width, height), kept)
    if preprocessing.resize is None and not preprocessing.squash:
        return Framing(cut, (0, 0, *cut), _largest_centre(image, cut[0] / cut[1]))
    if width * height <= _LONGEST_ASPECT * math.prod(preprocessing.scaled):
        return Framing((width, height), kept)
    # A strip would be scaled up to gigabytes. Scaling only the kept part differs by rounding.
    x, y = image[0] / width, image[1] / height
    right, bottom = min(kept[2] * x, image[0]), min(kept[3] * y, image[1])
    return Framing(cut, (0, 0, *cut), (left * x, top * y, right, bottom))


def least_side(preprocessing: Preprocessing, max_pixels: int) -> int:
    """Down to which a large JPEG may be decoded at a fraction of its size."""
    # A smaller decoding smooths the image, and so is only for a resize that would do the same.
    smooths = preprocessing.interpolation in ("bilinear", "bicubic", "lanczos")
    return _DRAFT_MARGIN * max(preprocessing.scaled) if smooths else max_pixels


def _scaled_size(image: Size, preprocessing: Preprocessing) -> Size:
    height, width = preprocessing.scaled
    if preprocessing.squash:
        return width, height
    if height == width:
        shorter, whole = min(image), _ROUND[preprocessing.resize_rounding]
        return whole(width * image[0] / shorter), whole(height * image[1] / shorter)
    # torchvision has no rule for an oblong. This is timm's.
    shrink = min(image[1] / height, image[0] / width)
    return round(image[0] / shrink), round(image[1] / shrink)


def _largest_centre(image: Size, aspect: float) -> tuple[float, float, float, float]:
    """The box that `ImageOps.fit` takes."""
    own = image[0] / image[1]
    width = aspect * image[1] if own > aspect else image[0]
    height = image[0] / aspect if own < aspect else image[1]
    left, top = (image[0] - width) / 2, (image[1] - height) / 2
    return left, top, left + width, top + height
