"""Decoding an image that was sent as base64."""

import binascii

from dfbnet.engines.errors import ImageError

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_base64(text: str) -> bytes:
    """Accepts either alphabet, missing padding, line breaks and a `data:` prefix."""
    if text.startswith(("http://", "https://")):
        raise ImageError("the server never fetches a URL; send the image itself, in base64")
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        encoded = text.encode("ascii").translate(_URL_SAFE, delete=b" \t\r\n")
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except ValueError as error:
        raise ImageError(f"the image is not valid base64: {error}") from error
