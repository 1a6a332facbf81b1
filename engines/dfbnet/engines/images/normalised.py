"""Converting between the normalised tensors that a user's model takes and a bundle's pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.pixels import Pixels

# In levels of 255, to allow for a mean or standard deviation that a client has rounded.
_OVERSHOOT = 2
# Real pixel levels average less than this from an integer, even in fp16. Other values average 0.25.
_ROUNDING = 0.1


def to_levels(
    images: NDArray[Any], preprocessing: Preprocessing, channels_last: bool
) -> NDArray[Any]:
    """A batch as NHWC floats from 0 to 255, in RGB. `dfbnet package` traces this into ONNX."""
    _, width, channels = preprocessing.shape
    order = np.arange(channels)[:: -1 if preprocessing.channels == "bgr" else 1]
    mean, std = (
        # A whole row or plane at a time is many times quicker than three numbers at a time.
        np.tile(values, (width, 1)) if channels_last else values[:, None, None]
        for values in 255 * np.array([preprocessing.mean, preprocessing.std], np.float32)[:, order]
    )
    levels: NDArray[Any] = images.astype(np.float32, copy=False) * std
    levels += mean
    levels = levels if channels_last else levels.transpose(0, 2, 3, 1)
    return levels[..., order] if preprocessing.channels == "bgr" else levels


def from_normalised(
    image: NDArray[Any], preprocessing: Preprocessing, channels_last: bool
) -> Pixels:
    """One image's pixels. Raises if the model's preprocessing cannot have produced `image`."""
    with np.errstate(over="ignore"):
        (levels,) = to_levels(image[None], preprocessing, channels_last)
    # NaN fails every comparison.
    fits = levels.min() >= -_OVERSHOOT and levels.max() <= 255 + _OVERSHOOT
    is_only_scaled = 0 <= image.min() < image.max() <= 1 and _is_whole(np.float32(255) * image)
    if not fits or (is_only_scaled and not _is_whole(levels)):
        raise ImageError(
            f"its values, from {image.min():.3g} to {image.max():.3g}, were not made by this "
            f"model's preprocessing: (pixel / 255 - {preprocessing.mean}) / {preprocessing.std}"
        )
    # In place and in the image's own order, then by planes: a fresh or strided copy costs more.
    pixels = np.rint(levels, out=levels).clip(0, 255, out=levels).astype(np.uint8)
    return np.stack([pixels[..., channel] for channel in range(pixels.shape[2])], axis=-1)


def normalise(
    pixels: Pixels, preprocessing: Preprocessing, channels_last: bool
) -> NDArray[np.float32]:
    """The inverse: a batch as the user's own code would prepare it."""
    channels = preprocessing.shape[2]
    mean, std = (
        np.array(values[:channels], np.float32)
        for values in (preprocessing.mean, preprocessing.std)
    )
    images = (pixels.astype(np.float32) / 255 - mean) / std
    images = images[..., ::-1] if preprocessing.channels == "bgr" else images
    return np.ascontiguousarray(images if channels_last else images.transpose(0, 3, 1, 2))


def _is_whole(levels: NDArray[Any]) -> bool:
    return bool(abs(levels - np.rint(levels)).mean() < _ROUNDING)
