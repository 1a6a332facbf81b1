"""The images of a request, in the forms in which clients send them."""

import binascii
from typing import TypeAlias

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.server.core.errors import TooLargeError
from dfbnet.server.settings import Limits

# Text is base64. It is decoded with the image, so that a fault stays that image's own.
Image: TypeAlias = bytes | str | Pixels


def check_image_count(count: int, limits: Limits) -> None:
    if count > limits.max_images:
        raise TooLargeError(f"a request takes at most {limits.max_images} images; split it up")


def decode_image(preprocessing: Preprocessing, max_pixels: int, image: Image) -> Pixels:
    # Text must never reach `to_pixels`, which would take it for a path.
    source = _decode_base64(image) if isinstance(image, str) else image
    return to_pixels(source, preprocessing, max_pixels)


def as_file(image: bytes | str) -> bytes:
    return _decode_base64(image) if isinstance(image, str) else image


def _decode_base64(text: str) -> bytes:
    """Takes line breaks and a `data:` prefix, as tools and browsers write them."""
    if text.startswith(("http://", "https://")):
        raise ImageError("the server never fetches a URL; send the image itself, in base64")
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        encoded = text.encode("ascii").translate(None, delete=b" \t\r\n")
        return binascii.a2b_base64(encoded, strict_mode=True)
    except ValueError as error:
        raise ImageError(f"the image is not valid base64: {error}") from error
