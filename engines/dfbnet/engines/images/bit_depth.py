"""From samples of any depth to 8-bit RGB. Pillow's own conversion clips them at 255."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from dfbnet.engines.errors import ImageError

_SIGNED, _WHITE_IS_ZERO = 2, 0
# Filters overshoot a little. And a picture of 0 to 255 that stays under the second would be black.
_OVERSHOOT, _DARKEST = 0.1, 16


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
    # In bands, so that no further copy of the whole is made.
    step = max(1, 2**20 // image.width)
    for top in range(0, image.height, step):
        band = np.asarray(image.crop((0, top, image.width, min(top + step, image.height))))
        grey[top : top + step] = _to_8_bits(band, white)
        if (clear := image.info.get("transparency")) is not None:
            grey[top : top + step][band == clear] = 255
    is_negative = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return Image.fromarray(~grey if is_negative else grey)


def _to_8_bits(samples: NDArray[Any], white: int) -> Any:
    if white > 255:
        return samples >> (white.bit_length() - 8)
    if not np.isfinite(samples).all():
        raise _unknown_scale("floats, of which some are not numbers")
    return np.rint(samples * (255 / white)).clip(0, 255)


def _white(image: Image.Image, tags: Any) -> int:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bits: int = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
        return (1 << bits) - 1
    # These formats do not say what white is. Only the two usual ranges are beyond doubt.
    low, high = map(float, image.getextrema())  # type: ignore[arg-type]
    if image.mode == "F" and -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        return 1
    if low >= 0 and _DARKEST <= high <= 255:
        return 255
    kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
    raise _unknown_scale(f"{kind} from {low:g} to {high:g}")


def _unknown_scale(samples: str) -> ImageError:
    return ImageError(
        f"the image's samples are {samples}, whose scale is unknown; "
        "save it with unsigned 8 or 16 bits, or as floats from 0 to 1"
    )
