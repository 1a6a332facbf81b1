"""Two ways to scale an image: Pillow's, and one with vector instructions that rounds otherwise."""

import math
from collections.abc import Callable
from typing import TypeAlias

from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from dfbnet.engines.bundle.certificate import Resizing

Size: TypeAlias = tuple[int, int]
Box: TypeAlias = tuple[int, int, int, int]
# Scales an image to a width and height, with a filter, and keeps a box of the result.
Resize: TypeAlias = Callable[[Image.Image, Size, Image.Resampling, Box], Image.Image]

_SAME_FILTER = {
    Image.Resampling.BILINEAR: ResizeAlg.convolution(FilterType.bilinear),
    Image.Resampling.BICUBIC: ResizeAlg.convolution(FilterType.catmull_rom),
    Image.Resampling.LANCZOS: ResizeAlg.convolution(FilterType.lanczos3),
}
# In pixels. Below it, setting up costs more than it saves.
_SMALLEST = 96 * 96


def resize_exactly(
    image: Image.Image, size: Size, method: Image.Resampling, kept: Box
) -> Image.Image:
    return image.resize(size, method).crop(kept)


def resize_quickly(
    image: Image.Image, size: Size, method: Image.Resampling, kept: Box
) -> Image.Image:
    if method not in _SAME_FILTER or max(math.prod(image.size), math.prod(size)) < _SMALLEST:
        return resize_exactly(image, size, method, kept)
    left, top, right, bottom = kept
    width, height = right - left, bottom - top
    # Width first, as in Pillow for all but very tall images. The order changes the rounding.
    start, length = _source_span(left, right, size[0], image.width)
    image = _scale(image, CropBox(start, 0, length, image.height), (width, image.height), method)
    start, length = _source_span(top, bottom, size[1], image.height)
    return _scale(image, CropBox(0, start, width, length), (width, height), method)


RESIZERS: dict[Resizing, Resize] = {"exact": resize_exactly, "quick": resize_quickly}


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
