"""Decoding a file to an upright RGB image, within a limit on its pixels."""

import io
import math
from contextlib import suppress

from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from dfbnet.engines.errors import DfbnetError, ImageError, ImageTooLargeError, shortage
from dfbnet.engines.images import repairs
from dfbnet.engines.images.av1 import largest_frame
from dfbnet.engines.images.bit_depth import to_rgb
from dfbnet.engines.images.formats import FORMATS, other_format
from dfbnet.engines.images.heic import is_heic, open_heic

MAX_PIXELS = 64_000_000
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
# Every row and column has an overhead, so a strip longer than this counts as at least this wide.
_LONG_STRIP, _MIN_STRIP_WIDTH = 2**16, 32
# Tiles and frames may overhang an image, by this many pixels and a quarter of the limit.
_OVERHANG = 2**20
# Pillow reads a plain-text PPM, or one with an unusual maximum, pixel by pixel in Python.
_MAX_SLOW_PIXELS = 2**19
# The bits of a TIFF's NewSubfileType that mark a page as a reduced copy or a mask.
_IS_A_COPY = 0b101

# Load the plugins now: Pillow would report one that fails to import later as an unknown format.
Image.init()


def decode(source: bytes | Image.Image, min_side: int, max_pixels: int) -> Image.Image:
    """A large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, but no smaller than `min_side`."""
    if isinstance(source, bytes) and not source:
        raise ImageError("the image is empty")
    try:
        if isinstance(source, bytes):
            image = load(source, min_side, max_pixels)
        else:
            _check_size(image := source, max_pixels)
            image.load()
        turn, image = upright_turn(image), to_rgb(image)
        return image if turn is None else image.transpose(turn)
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(
            f"the image, as it is stored, has more than {max_pixels:,} pixels; scale it down"
        ) from error
    except UnidentifiedImageError as error:
        raise ImageError(_why_unknown(source)) from error
    except DfbnetError:
        raise
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files.
        failure = shortage(error) or ImageError(f"the image is damaged or cut short: {error}")
        raise failure from error


def load(content: bytes, min_side: int, max_pixels: int) -> Image.Image:
    """The image as it is stored: not rotated, and in its own mode. Raises Pillow's errors."""

    def load_repaired(repaired: bytes) -> Image.Image:
        (image := _open(repaired, min_side, max_pixels)).load()
        return image

    try:
        image = _open(content, min_side, max_pixels)
        if repairs.lacks_end_marker(image, content):
            is_progressive = "progressive" in image.info
            return repairs.load_without_end_marker(content, is_progressive, load_repaired)
        image.load()
        return image
    except ValueError:  # For a PNG, this is the type of Pillow's limits on metadata.
        if not content.startswith(repairs.PNG_SIGNATURE):
            raise
    return load_repaired(repairs.without_compressed_metadata(content))


def _open(content: bytes, min_side: int, max_pixels: int) -> Image.Image:
    """Reads only the headers, and checks them against the limit."""
    _check_size(image := _read_headers(content), max_pixels)
    if _is_a_raw_preview(image, content):
        raise ImageError("a camera's raw file is not supported; develop it as a JPEG")
    if _stored_pixels(image, content) > 1.25 * max_pixels + _OVERHANG:
        raise Image.DecompressionBombError
    # For a HEIC, `draft` would pick the thumbnail, which may be a different image.
    if image.format != "HEIF":
        image.draft(None, (min_side, min_side))
    return image


def has_later_frames(content: bytes) -> bool:
    """Whether `decode` leaves out frames or pages. A JPEG's further images are no frames."""
    is_still_png = content.startswith(repairs.PNG_SIGNATURE) and b"acTL" not in content
    if is_still_png or content.startswith(b"\xff\xd8"):
        return False
    with suppress(Exception):
        if not getattr(image := _read_headers(content), "is_animated", False):
            return False
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            image.seek(1)
            return not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _IS_A_COPY
    # The first frame has been decoded, so a failure comes from a later one.
    return True


def _read_headers(content: bytes) -> Image.Image:
    if is_heic(content):
        return open_heic(content)
    return Image.open(io.BytesIO(content), formats=FORMATS)


def _is_a_raw_preview(image: Image.Image, content: bytes) -> bool:
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    tags, named = image.tag_v2, ExifTags.Base
    has_the_photo_inside = tags.get(named.NewSubfileType) == 1 and named.SubIFDs in tags
    return has_the_photo_inside or named.DNGVersion in tags or content[8:11] == b"CR\2"


def _check_size(image: Image.Image, max_pixels: int) -> None:
    shorter, longer = sorted(image.size)
    if longer * max(shorter, _MIN_STRIP_WIDTH if longer > _LONG_STRIP else 0) > max_pixels:
        raise Image.DecompressionBombError
    tiles = getattr(image, "tile", ())
    if shorter * longer > _MAX_SLOW_PIXELS and any(tile[0].startswith("ppm") for tile in tiles):
        raise ImageTooLargeError("a PPM of this size must be binary, with a maximum of 255")


def _stored_pixels(image: Image.Image, content: bytes) -> int:
    """The pixels that the decoder allocates, in formats where they can exceed the stated size."""
    if image.format == "AVIF":
        return largest_frame(content)
    if not (tags := getattr(image, "tag_v2", None)):
        return 0
    tile = [tags.get(tag) or 1 for tag in (TiffImagePlugin.TILEWIDTH, TiffImagePlugin.TILELENGTH)]
    return math.prod(
        -(-side // step) * int(step) for side, step in zip(image.size, tile, strict=True)
    )


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, from 1 (upright) to 8.

    `exif_transpose` also rewrites the other tags, and fails on a valid image if one is malformed.
    """
    # Viewers also take a missing or unreadable tag as upright.
    with suppress(Exception):
        if (found := image.getexif()[ExifTags.Base.Orientation]) in _TURNS:
            return int(found)
    return 1


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    return Image.Transpose[name] if (name := _TURNS.get(orientation(image))) else None


def _why_unknown(source: bytes | Image.Image) -> str:
    if isinstance(source, bytes) and source.startswith(repairs.PNG_SIGNATURE):
        return "the image is damaged or cut short: a PNG's header or metadata cannot be read"
    if isinstance(source, bytes) and source[:4] in TiffImagePlugin.PREFIXES:
        with suppress(Exception):
            tags, file = TiffImagePlugin.ImageFileDirectory_v2(source[:8]), io.BytesIO(source)
            file.seek(tags.next)
            tags.load(file)
            bits = tags[TiffImagePlugin.BITSPERSAMPLE][0]
            channels = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
            return (
                f"a TIFF with {channels} channels of these {bits}-bit values is not supported; "
                "save it as 8-bit RGB, or as a PNG"
            )
    supported = f"{', '.join(FORMATS)}, HEIC"
    if isinstance(source, bytes) and (name := other_format(source)):
        return f"{name} is not a supported format; convert it to one of {supported}"
    return f"not an image in a supported format ({supported})"
