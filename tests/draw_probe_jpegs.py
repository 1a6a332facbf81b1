"""Draws the stored JPEGs on which a GPU's decoder must match the CPU's before it is used.

Run it after changing them. It overwrites the files in the package.
"""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from dfbnet.engines.backends.decoding.selection import PROBES


def tiles(width: int, height: int, side: int) -> Image.Image:
    """Strong colours with sharp edges, on which a crude upsampling of colour shows."""
    colours = np.random.default_rng(width).integers(32, 224, (height, width, 3), np.uint8)
    return Image.fromarray(colours[np.arange(height) // side][:, np.arange(width) // side])


def draw(folder: Path) -> None:
    small = tiles(67, 45, 7)
    for sampling in ("4:4:4", "4:2:2", "4:2:0"):
        small.save(folder / f"{sampling.replace(':', '')}.jpg", quality=90, subsampling=sampling)
    small.convert("L").save(folder / "grey.jpg", quality=90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    tiles(203, 131, 13).save(folder / "turned.jpg", quality=80, exif=exif)
    # Above a million pixels nvJPEG has another decoder, and the CPU may decode at half the size.
    large = tiles(8, 8, 1).resize((1601, 1555), Image.Resampling.BICUBIC)
    large.save(folder / "large.jpg", quality=50, optimize=True)


if __name__ == "__main__":
    draw(Path(str(PROBES)))
