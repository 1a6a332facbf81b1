"""Images to pixels. Serving, the commands and training all decode here, so they cannot drift."""

import io
import math
import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.errors import ImageError, ImageTooLargeError

Pixels: TypeAlias = NDArray[np.uint8]
ImageSource: TypeAlias = bytes | str | os.PathLike[str] | Image.Image | Pixels

MAX_PIXELS = 64_000_000
_LONGEST_ASPECT = 8
# With this many decoded pixels left for each one that is kept, the result hardly differs.
_DRAFT_MARGIN = 3
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
# Pillow knows many more, and some of those (EPS) hand the bytes to another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
    | {".avif", ".heic", ".heif"}
)

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def to_pixels(
    source: ImageSource, preprocessing: Preprocessing, max_pixels: int = MAX_PIXELS
) -> Pixels:
    """The upright centre of an image, at the model's size: uint8 RGB, or one channel of grey."""
    if isinstance(source, np.ndarray):
        if source.dtype == np.uint8 and source.shape == preprocessing.shape:
            return source
        source = _from_array(source)
    elif isinstance(source, str | os.PathLike):
        source = _read(Path(source))
    image = _decode(source, preprocessing, max_pixels)
    if preprocessing.channels == "grey":
        return np.asarray(_cut(image.convert("L"), preprocessing))[:, :, None]
    return np.asarray(_cut(image, preprocessing))


def to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _cut(image: Image.Image, recipe: Preprocessing) -> Image.Image:
    size, method = recipe.cut[::-1], Image.Resampling[recipe.interpolation.upper()]
    if image.size == size and recipe.scaled == recipe.cut:
        return image
    if recipe.resize is None and not recipe.squash:
        return ImageOps.fit(image, size, method)

    # As torchvision's Resize and CenterCrop, to the last bit.
    width, height = _scaled_size(image, recipe)
    whole = round if recipe.crop_rounding == "nearest" else int
    left, top = whole((width - size[0]) / 2), whole((height - size[1]) / 2)
    kept = (left, top, left + size[0], top + size[1])
    if width * height <= _LONGEST_ASPECT * math.prod(recipe.scaled):
        return image.resize((width, height), method).crop(kept)
    # A strip would be scaled up to gigabytes. Scaling only the kept part differs by rounding.
    x, y = image.width / width, image.height / height
    right, bottom = min(kept[2] * x, image.width), min(kept[3] * y, image.height)
    return image.resize(size, method, box=(left * x, top * y, right, bottom))


def _scaled_size(image: Image.Image, recipe: Preprocessing) -> tuple[int, int]:
    height, width = recipe.scaled
    if recipe.squash:
        return width, height
    if height == width:
        shorter = min(image.size)
        return int(width * image.width / shorter), int(height * image.height / shorter)
    # torchvision has no rule for an oblong. This is timm's.
    shrink = min(image.height / height, image.width / width)
    return round(image.width / shrink), round(image.height / shrink)


def _from_array(array: Pixels) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3) or not array.size:
        raise ImageError(
            f"pixels must be uint8 of shape (height, width, 3), not {array.dtype} {array.shape}"
        )
    return to_image(array)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"cannot read {path}: {error.strerror}") from error


def _decode(source: bytes | Image.Image, recipe: Preprocessing, max_pixels: int) -> Image.Image:
    if isinstance(source, bytes) and not source:
        raise ImageError("the image is empty")
    try:
        image = source
        if not isinstance(image, Image.Image):
            image = Image.open(io.BytesIO(image), formats=FORMATS)
        # Only the header has been read so far.
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        if image is not source:
            # A large JPEG can be decoded at a half, a quarter or an eighth of its size.
            least = _DRAFT_MARGIN * max(recipe.scaled)
            image.draft(None, (least, least))
        return _to_rgb(_upright(image))
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(
            f"the image has more than {max_pixels:,} pixels; scale it down"
        ) from error
    except UnidentifiedImageError as error:
        raise ImageError(f"not an image in a supported format ({', '.join(FORMATS)})") from error
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files.
        raise ImageError(f"the image is damaged or cut short: {error}") from error


def _upright(image: Image.Image) -> Image.Image:
    """`exif_transpose` also rewrites the other tags, and fails on a sound photo with an odd one."""
    image.load()
    try:
        turn = _TURNS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # None, or unreadable, which viewers take as upright too.
        return image
    return image.transpose(Image.Transpose[turn])


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which turns 16-bit grey white.
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if (clear := image.info.get("transparency")) is not None:
            grey[levels == clear] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")
