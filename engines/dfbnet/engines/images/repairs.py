"""Files that viewers show whole, and Pillow refuses."""

from collections.abc import Callable

from PIL import Image

_END_OF_IMAGE = b"\xff\xd9"
_COMPRESSED_METADATA = (b"iCCP", b"zTXt", b"iTXt")


def jpeg_with_its_end(
    content: bytes, is_progressive: bool, load: Callable[[bytes], Image.Image]
) -> Image.Image:
    """For a JPEG that lacks only its end marker.

    The decoder reads a little ahead. If two different fillings give the same picture, then no
    pixel came from them. With the marker, it would paint missing rows grey and say nothing; but
    it ends a progressive file on nothing else.
    """
    end = _END_OF_IMAGE if is_progressive else b""
    first = hash(load(content + b"\x00" * 16 + end).tobytes())
    image = load(content + b"\xb5" * 16 + end)
    if hash(image.tobytes()) != first:
        raise OSError("image file is truncated")
    return image


def png_without_metadata(content: bytes) -> bytes:
    """Pillow refuses a colour profile or a text that inflates to over 1 MiB. Neither is used."""
    kept, start = bytearray(content[:8]), 8
    while start < len(content):
        # A chunk is its length, its type, its data and a checksum.
        end = start + 12 + int.from_bytes(content[start : start + 4])
        if content[start + 4 : start + 8] not in _COMPRESSED_METADATA:
            kept += content[start:end]
        start = end
    return bytes(kept)
