"""The geometry of preprocessing: crops, padding and the resize. The CPU and the GPU follow it."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from PIL import Image

from dfbnet.engines.bundle.model_metadata import Preprocessing, Rounding
from dfbnet.engines.images.resizing import Box, Size, is_opencv

# Enlarging the whole of a thin strip would take gigabytes. Past these limits (an aspect ratio for
# Pillow, and a length in pixels for OpenCV), only its middle is resized.
_MAX_ASPECT, _MAX_OPENCV_SIDE = 8, 2**14
# An image that would be larger once padded, or a strip that would, is resized first.
_MAX_PADDED_PIXELS, _MAX_PADDED_STRIP = 2**26, 2**22
# A JPEG that is decoded at this multiple of the model's resolution gives nearly the same result.
_DRAFT_MARGIN = 3
_ROUND: dict[Rounding, Callable[[float], int]] = {"nearest": round, "down": int}


_Part: TypeAlias = tuple[float, float, float, float]


class Framing(NamedTuple):
    """The image is cropped to `crop` and padded to `window`, both in its own coordinates.

    The result, or its `part`, is resized to `size`, and then cropped or padded to `kept`.
    """

    crop: Box
    window: Box
    size: Size
    kept: Box
    part: _Part | None = None


def frame(image: Size, preprocessing: Preprocessing) -> Framing:
    """Matches torchvision's Resize and CenterCrop exactly."""
    crop, padding = _after_crops(image, preprocessing), preprocessing.padding
    if padding is None or padding.kind == "border":
        return Framing(crop, crop, *_resizing(size_of(crop), preprocessing))
    if padding.kind == "pad" and (window := _padded(crop, preprocessing)):
        return Framing(crop, window, *_resizing(size_of(window), preprocessing))
    (width, height), (most_height, most_width) = size_of(crop), preprocessing.scaled
    shrink = max(height / most_height, width / most_width)
    size = max(1, round(width / shrink)), max(1, round(height / shrink))
    return Framing(crop, crop, size, _centre_crop(size, preprocessing))


def min_decoded_side(preprocessing: Preprocessing, max_pixels: int) -> int:
    """The shortest side at which a large JPEG may be decoded, to save time."""
    # Decoding at a reduced size smooths the image, so it suits only a filter that smooths too.
    smooths = preprocessing.interpolation in ("bilinear", "bicubic", "lanczos")
    if not smooths or any(step.counts_pixels for step in preprocessing.crops):
        return max_pixels
    share = math.prod(step.keep for step in preprocessing.crops)
    return math.ceil(_DRAFT_MARGIN * max(preprocessing.scaled) / max(share, 1 / max_pixels))


def fill_levels(preprocessing: Preprocessing) -> tuple[int, ...]:
    """The padding's level in each of the pixels' channels."""
    colour = preprocessing.padding.colour if preprocessing.padding else (0, 0, 0)
    pixel = Image.new("RGB", (1, 1), colour)
    return tuple((pixel.convert("L") if preprocessing.channels == "grey" else pixel).tobytes())


def size_of(box: Box) -> Size:
    return box[2] - box[0], box[3] - box[1]


def within(box: Box, size: Size) -> Box:
    return max(box[0], 0), max(box[1], 0), min(box[2], size[0]), min(box[3], size[1])


def relative_to(box: Box, origin: Box) -> Box:
    return box[0] - origin[0], box[1] - origin[1], box[2] - origin[0], box[3] - origin[1]


def _after_crops(image: Size, preprocessing: Preprocessing) -> Box:
    box = (0, 0, *image)
    for step in preprocessing.crops:
        width, height = size_of(box)
        if step.kind == "crop-square":
            width = height = step.kept_of(min(width, height))
        elif step.kind == "crop-width":
            width = step.kept_of(width)
        else:
            height = step.kept_of(height)
        box = _centred(box, (width, height), preprocessing.crop_rounding)
    return box


def _padded(box: Box, preprocessing: Preprocessing) -> Box | None:
    """To the aspect ratio of the model's input. None if that would take too much memory."""
    (width, height), aspect = size_of(box), preprocessing.cut[1] / preprocessing.cut[0]
    size = max(width, round(height * aspect)), max(height, round(width / aspect))
    most = min(_MAX_PADDED_PIXELS, max(_MAX_ASPECT * width * height, _MAX_PADDED_STRIP))
    return _centred(box, size, "down") if math.prod(size) <= most else None


def _resizing(image: Size, preprocessing: Preprocessing) -> tuple[Size, Box, _Part | None]:
    if is_opencv(preprocessing.interpolation):
        return _resizing_for_opencv(image, preprocessing)
    cut, size = preprocessing.cut[::-1], _scaled_size(image, preprocessing)
    kept = _centre_crop(size, preprocessing)
    if preprocessing.resize is None and not preprocessing.squash:
        return cut, (0, 0, *cut), _largest_centre(image, cut[0] / cut[1])
    if math.prod(size) <= _MAX_ASPECT * math.prod(preprocessing.scaled):
        return size, kept, None
    # Resizing only the kept part of a strip changes nothing but the rounding.
    x, y, inside = image[0] / size[0], image[1] / size[1], within(kept, size)
    right, bottom = min(inside[2] * x, image[0]), min(inside[3] * y, image[1])
    return size_of(inside), relative_to(kept, inside), (inside[0] * x, inside[1] * y, right, bottom)


def _resizing_for_opencv(
    image: Size, preprocessing: Preprocessing
) -> tuple[Size, Box, _Part | None]:
    """OpenCV takes no fractional box, so trimming a strip may shift the result by up to a pixel."""
    x, y = (
        int(old * (1 - _MAX_OPENCV_SIDE / new) / 2) if new > max(old, _MAX_OPENCV_SIDE) else 0
        for old, new in zip(image, _scaled_size(image, preprocessing), strict=True)
    )
    size = _scaled_size((image[0] - 2 * x, image[1] - 2 * y), preprocessing)
    part = (x, y, image[0] - x, image[1] - y) if x or y else None
    return size, _centre_crop(size, preprocessing), part


def _centre_crop(size: Size, preprocessing: Preprocessing) -> Box:
    return _centred((0, 0, *size), preprocessing.cut[::-1], preprocessing.crop_rounding)


def _centred(box: Box, size: Size, rounding: Rounding) -> Box:
    """A box of this size, on the same centre. Every library rounds a padding's margin down."""
    x, y = (
        (_ROUND[rounding] if old > new else int)((old - new) / 2)
        for old, new in zip(size_of(box), size, strict=True)
    )
    return box[0] + x, box[1] + y, box[0] + x + size[0], box[1] + y + size[1]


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


def _largest_centre(image: Size, aspect: float) -> _Part:
    """The box that `ImageOps.fit` takes."""
    ratio = image[0] / image[1]
    width = aspect * image[1] if ratio > aspect else image[0]
    height = image[0] / aspect if ratio < aspect else image[1]
    left, top = (image[0] - width) / 2, (image[1] - height) / 2
    return left, top, left + width, top + height
