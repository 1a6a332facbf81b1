"""Translates a transformers image processor into a `Preprocessing`.

Processors differ in more than their settings. So their mean and std are measured, and each
interpretation of their geometry is tested.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image
from torch import Tensor

from dfbnet.engines.bundle.geometry_steps import Colour, Pad, PadKind, as_colour
from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import Processor
from dfbnet.models.loaders.timm_models import timm_preprocessing
from dfbnet.models.synthetic import synthetic_images

# ImageNet's usual crop, which some processors have written into their code.
_USUAL_CROP_SHARE = 224 / 256


def import_transformers(model: object) -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise DfbnetError(
            f"{model} is a transformers model, and that package is an extra; "
            "`pip install transformers sentencepiece`"
        ) from None
    transformers.logging.disable_progress_bar()
    return transformers


def load_processor(place: str | Path, is_grey: bool = False) -> Processor:
    own = import_transformers(place).AutoImageProcessor.from_pretrained(
        place, trust_remote_code=False
    )
    prepare, name = partial(_prepare, own, "L" if is_grey else "RGB"), type(own).__name__
    colours = _colours(prepare, is_grey)
    fill = _corner_colour(prepare, colours)
    readings = [
        cut | colours | {"crop_rounding": rounding}
        for cut in _geometries(own, fill)
        for rounding in ("down", "nearest")
    ]
    return matched_processor(name, prepare, readings)


def matched_processor(
    name: str, prepare: Callable[[Image.Image], Tensor], readings: Sequence[dict[str, Any]]
) -> Processor:
    """With the first of these fields of a `Preprocessing` that gives the same pixels."""
    for fields in readings:
        preprocessing = PreprocessingOptions().over(**fields)
        processor = Processor(name, prepare, fields)
        if all(
            processor.is_matched_by(preprocessing, image)
            for image in synthetic_images(preprocessing.size)
        ):
            return processor
    return Processor(name, prepare, readings[0], is_matched=False)


def _prepare(processor: Any, mode: str, image: Image.Image) -> Tensor:
    images: Tensor = processor(image.convert(mode), return_tensors="pt")["pixel_values"]
    if images.ndim != 4:
        raise DfbnetError(f"a {type(processor).__name__} makes patches or tokens, and not images")
    return images.float()


def _colours(prepare: Any, is_grey: bool) -> dict[str, Any]:
    """The mean, std and channel order, measured on plain black, white and red."""

    def centre(colour: str) -> Any:
        (image,) = prepare(Image.new("RGB", (256, 256), colour)).double().numpy()
        return np.broadcast_to(image[:, image.shape[1] // 2, image.shape[2] // 2], 3)

    black, white, red = map(centre, ("black", "white", "red"))
    is_bgr = not is_grey and np.argmax(red - black) == 2
    std = 1 / (white - black)
    # To the digits that float32 holds, which gives back the published numbers.
    mean, std = (
        tuple(float(f"{value:.6g}") for value in values[:: -1 if is_bgr else 1])
        for values in ((-black * std).round(6) + 0, std)
    )
    return {"mean": mean, "std": std, "channels": "grey" if is_grey else "bgr" if is_bgr else "rgb"}


def _corner_colour(prepare: Any, colours: dict[str, Any]) -> Colour | None:
    """The colour that a wide image is padded with, if it is: its corner then ignores its own."""
    black, white = (
        prepare(Image.new("RGB", (512, 128), colour))[0, :, 0, 0].double().numpy()
        for colour in ("black", "white")
    )
    if not np.allclose(black, white):
        return None
    corner = np.broadcast_to(black, 3)[:: -1 if colours["channels"] == "bgr" else 1]
    return as_colour(corner * colours["std"] + colours["mean"])


def _geometries(processor: Any, fill: Colour | None) -> Iterator[dict[str, Any]]:
    """What the processor's settings may mean, the likeliest first."""
    if config := getattr(processor, "data_config", None):
        yield timm_preprocessing(config)
        return
    size = dict(processor.size)
    shorter = size.get("shortest_edge") or size.get("longest_edge")
    size |= {side: size.get(side) or size.get(f"max_{side}") for side in ("height", "width")}
    height, width = (shorter, shorter) if shorter else (size["height"], size["width"])
    cut = height, width
    if getattr(processor, "do_center_crop", False):
        cut = tuple(dict(processor.crop_size)[side] for side in ("height", "width"))
    elif fill is not None and getattr(processor, "pad_size", None):
        cut = tuple(dict(processor.pad_size)[side] for side in ("height", "width"))
    paddings = [Pad(kind=kind, colour=fill) for kind in get_args(PadKind)] if fill else [None]
    own_share = getattr(processor, "crop_pct", None) or 1
    # With torchvision, a processor that asks for Lanczos may get bicubic.
    for interpolation in dict.fromkeys((Image.Resampling(processor.resample).name, "bicubic")):
        for share, padding in product(dict.fromkeys((own_share, 1, _USUAL_CROP_SHARE)), paddings):
            least = (1, 1) if padding and padding.kind != "pad" else cut
            resize = [max(int(a / share), b) for a, b in zip((height, width), least, strict=True)]
            for squash in (not shorter, bool(shorter)):
                yield {
                    "steps": (padding,) if padding else (),
                    "size": cut[0],
                    "width": cut[1],
                    "resize": resize[0],
                    "resize_width": None if cut[0] == cut[1] and height == width else resize[1],
                    "squash": squash,
                    "interpolation": interpolation.lower(),
                }
