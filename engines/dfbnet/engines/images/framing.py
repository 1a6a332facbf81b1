"""The geometry of preprocessing: the resize and the crop. The CPU and the GPU both follow it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dfbnet.engines.bundle.model_metadata import Preprocessing, Rounding
from dfbnet.engines.images.resizing import Box, Size, is_opencv

# Enlarging the whole of a thin strip would take gigabytes. Past these limits (an aspect ratio for
# Pillow, and a length in pixels for OpenCV), only its middle is resized.
_MAX_ASPECT, _MAX_OPENCV_SIDE = 8, 2**14
# A JPEG that is decoded at this multiple of the model's resolution gives nearly the same result.
_DRAFT_MARGIN = 3
_ROUND: dict[Rounding, Callable[[float], int]] = {"nearest": round, "down": int}


class Framing(NamedTuple):
    """The image, or its `part`, is resized to `size` and then cropped to the box `kept`."""

    size: Size
    kept: Box
    part: tuple[float, float, float, float] | None = None


def frame(image: Size, preprocessing: Preprocessing) -> Framing:
    """Matches torchvision's Resize and CenterCrop exactly."""
    if is_opencv(preprocessing.interpolation):
        return _frame_for_opencv(image, preprocessing)
    cut, (width, height) = preprocessing.cut[::-1], _scaled_size(image, preprocessing)
    kept = _centre_crop((width, height), preprocessing)
    if preprocessing.resize is None and not preprocessing.squash:
        return Framing(cut, (0, 0, *cut), _largest_centre(image, cut[0] / cut[1]))
    if width * height <= _MAX_ASPECT * math.prod(preprocessing.scaled):
        return Framing((width, height), kept)
    # Resizing only the kept part of a strip changes nothing but the rounding.
    x, y = image[0] / width, image[1] / height
    right, bottom = min(kept[2] * x, image[0]), min(kept[3] * y, image[1])
    return Framing(cut, (0, 0, *cut), (kept[0] * x, kept[1] * y, right, bottom))


def min_decoded_side(preprocessing: Preprocessing, max_pixels: int) -> int:
    """The shortest side at which a large JPEG may be decoded, to save time."""
    # Decoding at a reduced size smooths the image, so it suits only a filter that smooths too.
    smooths = preprocessing.interpolation in ("bilinear", "bicubic", "lanczos")
    return _DRAFT_MARGIN * max(preprocessing.scaled) if smooths else max_pixels


def _frame_for_opencv(image: Size, preprocessing: Preprocessing) -> Framing:
    """OpenCV takes no fractional box, so trimming a strip may shift the result by up to a pixel."""
    x, y = (
        int(old * (1 - _MAX_OPENCV_SIDE / new) / 2) if new > max(old, _MAX_OPENCV_SIDE) else 0
        for old, new in zip(image, _scaled_size(image, preprocessing), strict=True)
    )
    size = _scaled_size((image[0] - 2 * x, image[1] - 2 * y), preprocessing)
    part = (x, y, image[0] - x, image[1] - y) if x or y else None
    return Framing(size, _centre_crop(size, preprocessing), part)


def _centre_crop(size: Size, preprocessing: Preprocessing) -> Box:
    (height, width), whole = preprocessing.cut, _ROUND[preprocessing.crop_rounding]
    left, top = whole((size[0] - width) / 2), whole((size[1] - height) / 2)
    return left, top, left + width, top + height


def _scaled_size(image: Size, preprocessing: Preprocessing) -> Size:
    height, width = preprocessing.scaled
    if preprocessing.squash:
        return width, height
    if height == width:
        shorter, whole = min(image), _ROUND[preprocessing.resize_rounding]
        return whole(width * image[0] / shorter), whole(height * image[1] / shorter)
    # torchvision has no rule for a non-square size. This is timm's.
    shrink = min(image[1] / height, image[0] / width)
    return round(image[0] / shrink), round(image[1] / shrink)


def _largest_centre(image: Size, aspect: float) -> tuple[float, float, float, float]:
    """The box that `ImageOps.fit` takes."""
    ratio = image[0] / image[1]
    width = aspect * image[1] if ratio > aspect else image[0]
    height = image[0] / aspect if ratio < aspect else image[1]
    left, top = (image[0] - width) / 2, (image[1] - height) / 2
    return left, top, left + width, top + height
