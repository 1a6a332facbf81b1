"""Three ways to resize: Pillow, its filters in SIMD (which round differently), and OpenCV."""

import importlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.errors import DfbnetError, first_line

Size: TypeAlias = tuple[int, int]
Box: TypeAlias = tuple[int, int, int, int]
# Resizes an image to (width, height) with a filter, and crops the result to a box.
Resize: TypeAlias = Callable[[Image.Image, Size, Image.Resampling, Box], Image.Image]

_SAME_FILTER = {
    Image.Resampling.BILINEAR: ResizeAlg.convolution(FilterType.bilinear),
    Image.Resampling.BICUBIC: ResizeAlg.convolution(FilterType.catmull_rom),
    Image.Resampling.LANCZOS: ResizeAlg.convolution(FilterType.lanczos3),
}
# Below this, the SIMD resizer's setup costs more than it saves.
_MIN_QUICK_PIXELS = 96 * 96


def resize_exactly(
    image: Image.Image, size: Size, method: Image.Resampling, kept: Box
) -> Image.Image:
    return image.resize(size, method).crop(kept)


def resize_quickly(
    image: Image.Image, size: Size, method: Image.Resampling, kept: Box
) -> Image.Image:
    pixels = max(math.prod(image.size), math.prod(size))
    if method not in _SAME_FILTER or pixels < _MIN_QUICK_PIXELS:
        return resize_exactly(image, size, method, kept)
    left, top, right, bottom = kept
    width, height = right - left, bottom - top
    # Width first, as in Pillow except for very tall images. The order changes the rounding.
    start, length = _source_span(left, right, size[0], image.width)
    image = _scale(image, CropBox(start, 0, length, image.height), (width, image.height), method)
    start, length = _source_span(top, bottom, size[1], image.height)
    return _scale(image, CropBox(0, start, width, length), (width, height), method)


RESIZERS: dict[Resizing, Resize] = {"exact": resize_exactly, "quick": resize_quickly}


def resize_with_opencv(image: Image.Image, size: Size, method: str, kept: Box) -> Image.Image:
    cv2, (left, top, right, bottom) = import_opencv(), kept
    interpolation = getattr(cv2, method.replace("opencv-", "INTER_").upper())
    resized = cv2.resize(np.asarray(image), size, interpolation=interpolation)
    return Image.fromarray(resized[top:bottom, left:right])


def is_opencv(interpolation: str) -> bool:
    return interpolation.startswith("opencv-")


def import_opencv() -> Any:
    """On demand, since few models need it. Any of its builds will do.

    OpenCV's thread count is process-wide, so it is set only in the processes that dfbnet starts.
    """
    try:
        return importlib.import_module("cv2")
    except ImportError as error:
        raise DfbnetError(
            f"this model resizes with OpenCV, which did not load ({first_line(error)}); "
            "`pip install opencv-python-headless`"
        ) from error


def _source_span(first: int, end: int, scaled: int, source: int) -> tuple[float, float]:
    # Whole multiples of a power of two, so that their sum cannot round past the edge.
    start, stop = (round(edge * source / scaled * 2**20) / 2**20 for edge in (first, end))
    return start, stop - start


def _scale(image: Image.Image, part: CropBox, size: Size, method: Image.Resampling) -> Image.Image:
    if image.size == size == (part.width, part.height):
        return image
    # With no colour, the memory is not cleared.
    scaled = Image.new(image.mode, size, None)
    Resizer().resize_pil(image, scaled, ResizeOptions(_SAME_FILTER[method], crop_box=part))
    return scaled
