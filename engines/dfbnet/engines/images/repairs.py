"""Two kinds of file that viewers show whole, and Pillow refuses.

Pillow's own switch for both, `LOAD_TRUNCATED_IMAGES`, is process-wide and also accepts files that
are cut short. OpenCV refuses the JPEG too.
"""

import io
from collections.abc import Callable, Iterator

from PIL import Image, ImageFile

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_END_OF_IMAGE = b"\xff\xd9"
_COMPRESSED_METADATA = (b"iCCP", b"zTXt", b"iTXt")


def lacks_end_marker(image: Image.Image, content: bytes) -> bool:
    """`image` has just been opened, so its file stands at the start of the first scan."""
    if image.format != "JPEG":
        return False
    assert isinstance(image, ImageFile.ImageFile) and image.fp
    return content.rfind(_END_OF_IMAGE, image.fp.tell()) < 0


def load_without_end_marker(
    content: bytes, is_progressive: bool, load: Callable[[bytes], Image.Image]
) -> Image.Image:
    """Decodes a JPEG that lacks only its end marker, and raises if it lacks any pixels too.

    libjpeg reads a little ahead, so the file needs padding. If two different paddings give the same
    image, no pixel came from them. Given the marker, libjpeg would silently paint missing rows
    grey, so only a progressive file gets it: nothing else ends one.
    """
    end = _END_OF_IMAGE if is_progressive else b""
    first = hash(load(content + b"\x00" * 16 + end).tobytes())
    image = load(content + b"\xb5" * 16 + end)
    if hash(image.tobytes()) != first:
        raise OSError("image file is truncated")
    return image


def without_compressed_metadata(png: bytes) -> bytes:
    """Pillow refuses a colour profile or a text that inflates to over 1 MiB. We use neither."""
    (kept := io.BytesIO()).write(PNG_SIGNATURE)
    kept.writelines(chunk for kind, chunk in png_chunks(png) if kind not in _COMPRESSED_METADATA)
    return kept.getvalue()


def png_chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The type of each chunk before IEND, and the whole chunk: length, type, data and checksum."""
    start = len(PNG_SIGNATURE)
    while (kind := png[start + 4 : start + 8]) not in (b"IEND", b""):
        size = 12 + int.from_bytes(png[start : start + 4])
        yield kind, png[start : start + size]
        start += size
