"""The images that `--bench` times: synthetic ones like a camera's JPEGs, or the user's."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from dfbnet.engines.bundle.files import write_private
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError, ImageError, writing
from dfbnet.engines.images.decoder_pool import decode_files
from dfbnet.engines.sources.listing import SourceName
from dfbnet.engines.sources.sampling import shuffled_images

log = logging.getLogger(__name__)

# Image `n` is tinted with the colour `n % len(TINTS)`, which gives `optimize` classes to learn.
TINTS = np.array([(50, -25, -25), (-25, 50, -25), (-25, -25, 50), (0, 0, 0)])
_QUALITY = 90
# Decoding time grows with the bytes. This much grain gives a camera's 2 to 3 bits a pixel.
_GRAIN = 7


@dataclass(frozen=True)
class ImageSet:
    description: str
    files: list[Path]


def synthetic_images(size: tuple[int, int], count: int, folder: Path) -> ImageSet:
    with ThreadPoolExecutor(usable_cores()) as pool:
        files = [*pool.map(partial(_draw, size, folder), range(count))]
    return ImageSet(f"{count} synthetic JPEGs of {size[0]}x{size[1]}", files)


def own_images(
    source: SourceName, limit: int, preprocessing: Preprocessing, folder: Path
) -> ImageSet:
    """Local copies of the readable images, so that no step times remote storage."""
    sample, files = shuffled_images(source, limit), list[Path]()
    decoded = (item for chunk in decode_files(sample, preprocessing) for item in chunk)
    for file, pixels in zip(sample, decoded, strict=True):
        if isinstance(pixels, ImageError):
            log.warning("Skipped %s: %s", file, pixels)
        else:
            files.append(folder / f"{len(files)}{Path(file.name).suffix}")
            write_private(files[-1], file.read_bytes())
    if not files:
        raise DfbnetError(f"{source} holds no image that can be read")
    return ImageSet(f"{len(files)} of your images", files)


def _draw(size: tuple[int, int], folder: Path, number: int) -> Path:
    """Blotches at every scale, as a photo has, under a sensor's grain."""
    random = np.random.default_rng(number)
    colour = 128 + TINTS[number % len(TINTS)] + random.integers(-10, 10, 3)
    image = Image.new("RGB", (1, 1), tuple(colour.tolist()))
    for shrink, strength in ((128, 25), (32, 18), (8, 12), (2, 9), (1, _GRAIN)):
        width, height = (max(2, side // shrink) for side in size)
        smooth = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.int16)
        # Fine detail is in the brightness alone.
        shape = height, width, 3 if shrink > 8 else 1
        detail = random.integers(-strength, strength, shape, np.int16, endpoint=True)
        image = Image.fromarray((smooth + detail).clip(0, 255).astype(np.uint8))
    with writing(path := folder / f"{size[0]}x{size[1]}-{number}.jpg"):
        image.save(path, quality=_QUALITY)
    return path
