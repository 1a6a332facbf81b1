"""Two ways to scale an image: Pillow's, and one with vector instructions that rounds otherwise."""

from collections.abc import Callable
from typing import TypeAlias

from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

# Takes an image, its new width and height, and the filter.
Resize: TypeAlias = Callable[[Image.Image, tuple[int, int], Image.Resampling], Image.Image]

_OPTIONS = {
    method: ResizeOptions(ResizeAlg.convolution(same_filter))
    for method, same_filter in (
        (Image.Resampling.BILINEAR, FilterType.bilinear),
        (Image.Resampling.BICUBIC, FilterType.catmull_rom),
        (Image.Resampling.LANCZOS, FilterType.lanczos3),
    )
}
# In pixels. Below it, setting up costs more than it saves.
_SMALLEST = 96 * 96


def resize_exactly(
    image: Image.Image, size: tuple[int, int], method: Image.Resampling
) -> Image.Image:
    return image.resize(size, method)


def resize_quickly(
    image: Image.Image, size: tuple[int, int], method: Image.Resampling
) -> Image.Image:
    if method not in _OPTIONS or max(image.width * image.height, size[0] * size[1]) < _SMALLEST:
        return image.resize(size, method)
    resizer = Resizer()
    # Width first, as in Pillow. The other order rounds and clips differently in between.
    for step in ((size[0], image.height), size):
        if step != image.size:
            # With no colour, the memory is not cleared.
            source, image = image, Image.new(image.mode, step, None)
            resizer.resize_pil(source, image, _OPTIONS[method])
    return image
