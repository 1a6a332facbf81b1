"""Stripping a file's metadata (EXIF, XMP and so on), except its orientation, without re-encoding.

Only the parts that a decoder needs are copied, so that unknown kinds of metadata go too.
"""

import io
import re
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress

from PIL import ExifTags, Image

from dfbnet.engines.errors import ImageError
from dfbnet.engines.images import decoding
from dfbnet.engines.images.heif_stripping import blank_metadata
from dfbnet.engines.images.repairs import png_chunks

# The image has been decoded once already, within the server's limit.
_ANY_SIZE = sys.maxsize
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_APP0, _APP1, _APP14, _START_OF_SCAN, _END_OF_IMAGE = 0xE0, 0xE1, 0xEE, 0xDA, 0xD9
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_WEBP_PIXELS = (b"ALPH", b"VP8 ", b"VP8L")
_WEBP_HAS_ALPHA, _WEBP_HAS_EXIF = 0x10, 0x08


def without_metadata(content: bytes) -> tuple[bytes, str]:
    """A file that decodes to the same pixels, and its suffix. `content` must be a valid image.

    Where the compressed pixels cannot be copied by themselves, the decoded ones become a PNG.
    """
    # A JPEG is compared at an eighth of its size, which is much quicker.
    stored = decoding.load(content, 1, _ANY_SIZE)
    # A phone's JPEG with a second image inside is an MPO to Pillow.
    kind = "jpeg" if stored.format == "MPO" else str(stored.format).lower()
    exif = _exif(decoding.orientation(stored))
    upright = decoding.decode(stored, 1, _ANY_SIZE)
    if copy := _COPIERS.get(kind):
        with suppress(ImageError, ValueError, LookupError, struct.error):
            found = decoding.decode(bare := copy(content, exif), 1, _ANY_SIZE)
            if (found.size, found.tobytes()) == (upright.size, upright.tobytes()):
                return bare, kind
    if kind == "jpeg":
        # The size that a JPEG is decoded at depends on the model, so no PNG is equivalent.
        raise ImageError("the JPEG does not decode the same without its metadata")
    upright.info.clear()
    upright.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue(), "png"


def _exif(orientation: int) -> bytes:
    if orientation == 1:
        return b""
    (tags := Image.Exif())[ExifTags.Base.Orientation] = orientation
    return tags.tobytes().removeprefix(b"Exif\0\0")


def _copy_jpeg(content: bytes, exif: bytes) -> bytes:
    parts = [content[:2]]
    for marker, data, scan in _jpeg_segments(content):
        # These two say how the colours are coded. What follows their fixed fields is dropped.
        if marker == _APP0 and data.startswith(b"JFIF\0"):
            parts.append(_jpeg_segment(marker, data[:12] + bytes(2)))
        elif marker == _APP14 and data.startswith(b"Adobe"):
            parts.append(_jpeg_segment(marker, data[:12]))
        elif marker == _END_OF_IMAGE:
            parts.append(bytes([0xFF, marker]))
        elif marker < _APP0:
            if exif:
                parts.append(_jpeg_segment(_APP1, b"Exif\0\0" + exif))
            parts += _jpeg_segment(marker, data), scan
            exif = b""
    return b"".join(parts)


def _jpeg_segments(content: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each marker, its data, and any scan. Phones put more images and videos after the end."""
    found = _JPEG_MARKER.search(content)
    while found:
        if (marker := found[0][1]) == _END_OF_IMAGE:
            yield marker, b"", b""
            return
        start = found.end()
        end = start + int.from_bytes(content[start : start + 2])
        found = _JPEG_MARKER.search(content, end)
        scan = content[end : found.start() if found else None] if marker == _START_OF_SCAN else b""
        yield marker, content[start + 2 : end], scan


def _jpeg_segment(marker: int, data: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data


def _copy_png(content: bytes, exif: bytes) -> bytes:
    chunks = (chunk for kind, chunk in png_chunks(content) if kind in _PNG_PIXELS)
    header, *rest = chunks
    turn = _png_chunk(b"eXIf", exif) if exif else b""
    return b"".join([content[:8], header, turn, *rest, _png_chunk(b"IEND", b"")])


def _png_chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def _copy_webp(content: bytes, exif: bytes) -> bytes:
    """An animation has none of these chunks, and so becomes a PNG of its first frame."""
    parts, start = [b"WEBP"], 12
    while start < min(len(content), 8 + int.from_bytes(content[4:8], "little")):
        kind, size = struct.unpack_from("<4sI", content, start)
        data = content[start + 8 : start + 8 + size]
        if kind == b"VP8X":
            flags = data[0] & _WEBP_HAS_ALPHA | (_WEBP_HAS_EXIF if exif else 0)
            parts.append(_riff_chunk(kind, bytes([flags]) + data[1:10]))
        elif kind in _WEBP_PIXELS:
            parts.append(_riff_chunk(kind, data))
        start += 8 + size + size % 2
    return _riff_chunk(b"RIFF", b"".join([*parts, _riff_chunk(b"EXIF", exif) if exif else b""]))


def _riff_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(data)) + data + bytes(len(data) % 2)


_COPIERS: dict[str, Callable[[bytes, bytes], bytes]] = {
    "jpeg": _copy_jpeg,
    "png": _copy_png,
    "webp": _copy_webp,
    # These keep the orientation in the container, and decoders ignore the one in EXIF.
    **dict.fromkeys(("avif", "heif"), lambda content, _: blank_metadata(content)),
}
