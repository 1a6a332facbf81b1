"""The images of a request, in the forms in which clients send them."""

import binascii
from collections.abc import Callable
from typing import TypeAlias

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.server.core.errors import TooLargeError
from dfbnet.server.settings import Limits, Settings

# Text is base64. It is decoded with the image, so that a fault stays that image's own.
Image: TypeAlias = bytes | str | Pixels

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def check_image_count(count: int, limits: Limits) -> None:
    if count > limits.max_images:
        raise TooLargeError(f"a request takes at most {limits.max_images} images; split it up")


def decode_image(
    manifest: Manifest,
    settings: Settings,
    note_decoded: Callable[[int], None],
    image: Image,
) -> Pixels:
    # Text must never reach `to_pixels`, which would take it for a path.
    source = _decode_base64(image) if isinstance(image, str) else image
    resize = RESIZERS[manifest.served_resizing(settings.exact_resize)]
    return to_pixels(source, manifest.preprocessing, settings.max_pixels, note_decoded, resize)


def as_file(image: bytes | str) -> bytes:
    return _decode_base64(image) if isinstance(image, str) else image


def _decode_base64(text: str) -> bytes:
    """Takes either alphabet, no padding, line breaks and a `data:` prefix."""
    if text.startswith(("http://", "https://")):
        raise ImageError("the server never fetches a URL; send the image itself, in base64")
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        encoded = text.encode("ascii").translate(_URL_SAFE, delete=b" \t\r\n")
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except ValueError as error:
        raise ImageError(f"the image is not valid base64: {error}") from error
