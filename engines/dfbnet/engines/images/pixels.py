"""Images to pixels. Serving, the commands and training all decode here, so they cannot drift."""

import math
import os
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.decoding import MAX_PIXELS, decode
from dfbnet.engines.images.framing import (
    fill_levels,
    frame,
    min_decoded_side,
    relative_to,
    size_of,
    within,
)
from dfbnet.engines.images.resizing import (
    Box,
    Resize,
    is_opencv,
    resize_exactly,
    resize_with_opencv,
)
from dfbnet.engines.images.source_file import SourceFile

Pixels: TypeAlias = NDArray[np.uint8]
ImageSource: TypeAlias = (
    bytes | bytearray | memoryview | str | os.PathLike[str] | SourceFile | Image.Image | Pixels
)


def to_pixels(
    source: ImageSource,
    preprocessing: Preprocessing,
    max_pixels: int = MAX_PIXELS,
    note_decoded: Callable[[int], None] | None = None,
    resize: Resize = resize_exactly,
) -> Pixels:
    """An image made upright, resized and cropped for the model: uint8 RGB, or one grey channel."""
    if isinstance(source := read_source(source), np.ndarray):
        if source.dtype == np.uint8 and source.shape == preprocessing.shape:
            return source
        source = _from_array(source)
    image = decode(source, min_decoded_side(preprocessing, max_pixels), max_pixels)
    if note_decoded:
        padded = size_of(frame(image.size, preprocessing).window) if preprocessing.padding else ()
        note_decoded(max(math.prod(image.size), math.prod(padded)))
    if preprocessing.channels == "grey":
        return np.asarray(_resize_and_crop(image.convert("L"), preprocessing, resize))[:, :, None]
    return np.asarray(_resize_and_crop(image, preprocessing, resize))


def read_source(source: ImageSource) -> bytes | Image.Image | Pixels:
    """A file's bytes, however the file is given. A PIL image or an array is returned unchanged."""
    if isinstance(source, str | os.PathLike):
        source = SourceFile(name := os.fspath(source), name)
    if isinstance(source, SourceFile):
        return source.read_bytes()
    return bytes(source) if isinstance(source, bytearray | memoryview) else source


def to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _resize_and_crop(
    image: Image.Image, preprocessing: Preprocessing, resize: Resize
) -> Image.Image:
    is_ready = image.size[::-1] == preprocessing.cut == preprocessing.scaled
    if is_ready and not preprocessing.crops:
        return image
    crop, window, size, kept, part = frame(image.size, preprocessing)
    if size_of(crop) != image.size:
        image = image.crop(crop)
    image, inside = _padded(image, relative_to(window, crop), preprocessing), within(kept, size)
    if is_opencv(preprocessing.interpolation):
        image = image.crop(part) if part else image
        image = resize_with_opencv(image, size, preprocessing.interpolation, inside)
    else:
        method = Image.Resampling[preprocessing.interpolation.upper()]
        image = image.resize(size, method, part) if part else resize(image, size, method, inside)
    return _padded(image, relative_to(kept, inside), preprocessing)


def _padded(image: Image.Image, box: Box, preprocessing: Preprocessing) -> Image.Image:
    """`box` surrounds the image."""
    if size_of(box) == image.size:
        return image
    padded = Image.new(image.mode, size_of(box), fill_levels(preprocessing))
    padded.paste(image, (-box[0], -box[1]))
    return padded


def _from_array(array: Pixels) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3) or not array.size:
        raise ImageError(
            f"pixels must be uint8 of shape (height, width, 3), not {array.dtype} {array.shape}"
        )
    return to_image(array)
