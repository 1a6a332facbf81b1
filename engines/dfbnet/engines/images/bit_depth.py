"""Converting an image of any bit depth to 8-bit RGB. Pillow's own conversion clips at 255."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from dfbnet.engines.errors import ImageError

_SIGNED, _WHITE_IS_ZERO = 2, 0
# Filtering may take floats a little outside 0 to 1.
_OVERSHOOT = 0.1
# An image whose maximum is lower would be nearly black, so its scale is probably not 0 to 255.
_MIN_BRIGHTEST = 16


def to_rgb(image: Image.Image) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    if image.mode == "L" and _SIGNED in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()):
        raise _unknown_scale("signed 8-bit integers")
    if image.mode.startswith(("I", "F")):
        image = _grey(image, tags)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _grey(image: Image.Image, tags: Any) -> Image.Image:
    white = _white(image, tags)
    grey = np.empty(image.size[::-1], np.uint8)
    # In bands, to avoid another copy of the whole image.
    step = max(1, 2**20 // image.width)
    for top in range(0, image.height, step):
        band = np.asarray(image.crop((0, top, image.width, min(top + step, image.height))))
        grey[top : top + step] = _to_8_bits(band, white)
        if (clear := image.info.get("transparency")) is not None:
            grey[top : top + step][band == clear] = 255
    is_negative = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return Image.fromarray(~grey if is_negative else grey)


def _to_8_bits(values: NDArray[Any], white: int) -> Any:
    if white > 255:
        return values >> (white.bit_length() - 8)
    if not np.isfinite(values).all():
        raise _unknown_scale("floats, some of them NaN or infinite")
    return np.rint(values * (255 / white)).clip(0, 255)


def _white(image: Image.Image, tags: Any) -> int:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bits: int = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
        return (1 << bits) - 1
    # These formats do not say what white is. Only the two usual ranges are unambiguous.
    low, high = map(float, image.getextrema())  # type: ignore[arg-type]
    if image.mode == "F" and -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        return 1
    if low >= 0 and _MIN_BRIGHTEST <= high <= 255:
        return 255
    kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
    raise _unknown_scale(f"{kind} from {low:g} to {high:g}")


def _unknown_scale(values: str) -> ImageError:
    return ImageError(
        f"the image's values are {values}, whose scale is unknown; "
        "save it with unsigned 8 or 16 bits, or as floats from 0 to 1"
    )
