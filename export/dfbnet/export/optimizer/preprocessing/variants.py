"""The changes to a preprocessing that the search tries, as fields of a `Preprocessing`."""

from collections.abc import Iterator
from itertools import product
from typing import Any, get_args

import numpy as np

from dfbnet.engines.bundle.geometry_steps import BLACK, WHITE, Crop, Pad, Step, as_colour
from dfbnet.engines.bundle.model_metadata import Interpolation, Preprocessing, Rounding
from dfbnet.engines.images.resizing import is_opencv
from dfbnet.models.loaders.named_preprocessing import (
    NAMED_PREPROCESSING,
    USUAL_NORMALISATIONS,
    WITHOUT_INFO_BARS,
    as_grey,
)

_CROP_SHARES = (1, 0.875, 0.95, 0.9)
_USUAL = ("bilinear", "opencv-linear", "bicubic")
# Relative differences that matter no more than the filter, as between ImageNet's mean and CLIP's.
_SAME_MARGIN, _SAME_NORMALISATION = 0.08, 0.25
# YOLO's.
_LETTERBOX_GREY = (114, 114, 114)


def named(preprocessing: Preprocessing) -> list[dict[str, Any]]:
    return [
        item.at(preprocessing.size, preprocessing.channels == "grey")
        for item in NAMED_PREPROCESSING.values()
    ]


def unlike(preprocessing: Preprocessing) -> Iterator[dict[str, Any]]:
    """Each named preprocessing's geometry, its colours, and both, where they clearly differ."""
    for other in named(preprocessing):
        geometry, colouring = {"squash": other["squash"]}, {"channels": other["channels"]}
        # A crop of the top and bottom is too rare to hold against a preprocessing that fits.
        geometry["steps"] = tuple(step for step in other["steps"] if isinstance(step, Pad))
        if abs(other["resize"] - preprocessing.scaled[0]) > _SAME_MARGIN * preprocessing.size:
            geometry |= {"resize": other["resize"], "resize_width": None}
        normalisation = (*other["mean"], *other["std"])
        if not np.allclose(
            normalisation, (*preprocessing.mean, *preprocessing.std), rtol=_SAME_NORMALISATION
        ):
            colouring |= {"mean": other["mean"], "std": other["std"]}
        yield from (geometry, colouring, geometry | colouring)
        # OpenCV reads BGR, so any mean and std may come in that order.
        if preprocessing.channels == "bgr":
            yield colouring | {"channels": "bgr"}


def squashed(preprocessing: Preprocessing, interpolation: str) -> dict[str, Any]:
    geometry = {"resize": preprocessing.size, "resize_width": None, "squash": True, "steps": ()}
    return geometry | {"interpolation": interpolation}


def geometries(preprocessing: Preprocessing) -> Iterator[dict[str, Any]]:
    """The likeliest first."""
    own_rounding = {
        name: getattr(preprocessing, name) for name in ("resize_rounding", "crop_rounding")
    }
    sizes = [*(int(preprocessing.size / share) for share in _CROP_SHARES), preprocessing.size + 8]
    for resize, interpolation, squash in product(dict.fromkeys(sizes), _USUAL, (True, False)):
        geometry = {"resize": resize, "resize_width": None, "squash": squash, "steps": ()}
        geometry |= {"interpolation": interpolation, **own_rounding}
        if squash or not is_opencv(interpolation):
            yield geometry
        else:
            # With no smoothing, a shift by one pixel is as bad as another filter.
            for rounding in get_args(Rounding):
                yield geometry | {"crop_rounding": "down", "resize_rounding": rounding}
    for interpolation in get_args(Interpolation):
        yield {"interpolation": interpolation}
        yield squashed(preprocessing, interpolation)
    for of_the_resize, of_the_crop in product(get_args(Rounding), repeat=2):
        yield {"resize_rounding": of_the_resize, "crop_rounding": of_the_crop}


def with_steps(preprocessing: Preprocessing) -> Iterator[dict[str, Any]]:
    for steps, interpolation in product(_usual_steps(preprocessing), _USUAL):
        yield squashed(preprocessing, interpolation) | {"steps": steps}


def pairs(preprocessing: Preprocessing) -> Iterator[dict[str, Any]]:
    """The commonest geometries that come with other colours too."""
    yield from (squashed(preprocessing, "opencv-linear") | item for item in colours(preprocessing))
    for fill, interpolation, item in product((WHITE, BLACK), _USUAL, colours(preprocessing)):
        yield squashed(preprocessing, interpolation) | {"steps": (Pad(colour=fill),)} | item


def colours(preprocessing: Preprocessing) -> Iterator[dict[str, Any]]:
    for normalisation in (
        {"mean": preprocessing.mean, "std": preprocessing.std},
        *USUAL_NORMALISATIONS,
    ):
        if preprocessing.channels == "grey":
            yield as_grey(normalisation)
        else:
            yield from (normalisation | {"channels": order} for order in ("rgb", "bgr"))


def _usual_steps(preprocessing: Preprocessing) -> Iterator[tuple[Step, ...]]:
    for colour in dict.fromkeys((WHITE, BLACK, as_colour(preprocessing.mean), _LETTERBOX_GREY)):
        yield from ((Pad(colour=colour),), (Pad(kind="letterbox", colour=colour),))
    yield (WITHOUT_INFO_BARS,)
    yield from ((Crop(kind="crop-height", keep=share),) for share in (0.7, 0.8, 0.9))
    yield from ((Crop(kind="crop-square", keep=share),) for share in (1, 0.875))
    # `tf.image.central_crop`, as Inception has it.
    yield Crop(kind="crop-height", keep=0.875), Crop(kind="crop-width", keep=0.875)
