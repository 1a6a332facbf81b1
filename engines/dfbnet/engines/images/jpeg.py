"""The JPEG files that a GPU may decode. Only their headers are read here."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeAlias

from msgspec import Struct
from PIL import Image, JpegImagePlugin

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.images.decoding import MAX_PIXELS, upright_turn
from dfbnet.engines.images.framing import min_decoded_side
from dfbnet.engines.images.pixels import ImageSource, Pixels, read_source

DecodeOn: TypeAlias = Literal["auto", "cpu", "gpu"]

# The limits of decoding hardware, and of the decoder's memory for one batch.
MAX_GPU_SIDE, MAX_GPU_PIXELS = 2**14, 2**26
_MAX_ASPECT = 16
_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_BASELINE, _HUFFMAN_TABLE, _QUANTISERS, _SCAN = 0xC0, 0xC4, 0xDB, 0xDA
# A restart interval, the application segments and a comment.
_OPTIONAL = {0xDD, *range(0xE0, 0xF0), 0xFE}
_MAX_SEGMENTS = 256
# In a scan, 0xFF is followed by a zero or is a restart marker. Anything else ends the scan.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")
# The luma's sampling factors (horizontal, vertical) in 4:4:4, 4:2:2 and 4:2:0, as in the probes.
_SAMPLINGS = ((1, 1), (2, 1), (2, 2))


class Jpeg(Struct, frozen=True, array_like=True, gc=False):
    """A JPEG that is not decoded yet, with what Pillow read in its header."""

    content: bytes
    # As stored, before any rotation.
    width: int
    height: int
    # The transposition that makes the image upright.
    turn: Image.Transpose | None
    # The CPU would decode at 1/reduction of the size, averaging blocks of that side.
    reduction: int


# The output of a CPU decoder.
Prepared: TypeAlias = Pixels | Jpeg


def for_gpu(
    content: bytes, preprocessing: Preprocessing, max_pixels: int = MAX_PIXELS
) -> Jpeg | None:
    """None for a file on which a GPU might differ from the CPU. The CPU then decodes it."""
    if not (end := _end_of_baseline(content)):
        return None
    with suppress(Exception):  # Pillow raises a dozen types on damaged files.
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        assert isinstance(image, JpegImagePlugin.JpegImageFile)
        (width, height), (shorter, longer) = image.size, sorted(image.size)
        fits = longer <= min(MAX_GPU_SIDE, _MAX_ASPECT * shorter)
        if fits and width * height <= min(max_pixels, MAX_GPU_PIXELS) and _is_ordinary(image):
            min_side = min_decoded_side(preprocessing, max_pixels)
            drafted = image.draft(None, (min_side, min_side))
            reduction = round(width / drafted[1][2]) if drafted else 1
            return Jpeg(content[:end], width, height, upright_turn(image), reduction)
    return None


def prepare(
    source: ImageSource,
    preprocessing: Preprocessing,
    decode: Callable[[ImageSource], Pixels],
    to_gpu: bool,
    max_pixels: int = MAX_PIXELS,
) -> Prepared:
    """With `to_gpu`, a JPEG that suits the GPU is left undecoded."""
    if to_gpu and isinstance(source := read_source(source), bytes):
        return for_gpu(source, preprocessing, max_pixels) or decode(source)
    return decode(source)


def _end_of_baseline(content: bytes) -> int | None:
    """The end of a baseline JPEG with one complete scan, the only kind that hardware decodes.

    Given a file that is cut short or lacks a table, nvJPEG may return an image with no error.
    """
    if not content.startswith(_START):
        return None
    at, kinds = 2, list[int]()
    while _SCAN not in kinds[-1:]:
        if at + 4 > len(content) or content[at] != 0xFF or len(kinds) == _MAX_SEGMENTS:
            return None
        kinds.append(content[at + 1])
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    is_baseline = {*kinds} - _OPTIONAL == {_BASELINE, _HUFFMAN_TABLE, _QUANTISERS, _SCAN}
    if is_baseline and kinds.count(_BASELINE) == 1 and (marker := _MARKER.search(content, at)):
        return marker.end() if marker[0] == _END and marker.start() > at else None
    return None


def _is_ordinary(image: JpegImagePlugin.JpegImageFile) -> bool:
    """Grey, or YCbCr with a common chroma subsampling."""
    if image.mode not in ("L", "RGB"):
        return False
    names = bytes(name for name, *_ in image.layer)
    luma, *chroma = ((across, down) for _, across, down, _ in image.layer)
    is_ycbcr = names != b"RGB" and image.info.get("adobe_transform") != 0
    return not chroma or (is_ycbcr and luma in _SAMPLINGS and chroma == [(1, 1)] * 2)
