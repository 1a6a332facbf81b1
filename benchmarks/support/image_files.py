"""A seeded choice of image files, as clients would send them."""

import io
import random
from pathlib import Path
from typing import Annotated, TypeAlias

import typer
from PIL import Image

from dfbnet.engines.images.folders import find_images

ORDINARY_SIZE = (500, 375)

EnlargeOption: TypeAlias = Annotated[
    bool, typer.Option("--enlarge", help="Resize the images to JPEGs of 500 by 375 first.")
]


def read_images(folder: Path, limit: int, enlarge: bool = False) -> list[bytes]:
    paths = find_images(folder)
    chosen = random.Random(0).sample(paths, min(len(paths), limit))
    return [_enlarged(path) if enlarge else path.read_bytes() for path in chosen]


def _enlarged(path: Path) -> bytes:
    with Image.open(path) as image:
        larger = image.convert("RGB").resize(ORDINARY_SIZE, Image.Resampling.LANCZOS)
    larger.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
