"""The common ways to prepare an image, for `--preprocessing`."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, TypeAlias

from dfbnet.engines.bundle.geometry_steps import WHITE, Crop, Pad, Step
from dfbnet.engines.bundle.model_metadata import Channels, Interpolation

PreprocessingName: TypeAlias = Literal[
    "imagenet",
    "imagenet-squash",
    "clip",
    "siglip",
    "vit",
    "keras",
    "keras-0-1",
    "keras-tf",
    "keras-caffe",
    "keras-torch",
    "wd14",
    "wd14-timm",
    "joytag",
    "speciesnet",
]

IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
FROM_0_TO_1: dict[str, Any] = {"mean": (0.0,) * 3, "std": (1.0,) * 3}
FROM_MINUS_1_TO_1: dict[str, Any] = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
FROM_0_TO_255: dict[str, Any] = {"mean": (0.0,) * 3, "std": (1 / 255,) * 3}
_CLIP = {"mean": (0.481455, 0.457828, 0.408211), "std": (0.26863, 0.261303, 0.275777)}
_CAFFE = FROM_0_TO_255 | {"mean": (0.48502, 0.457957, 0.407604)}
# The commonest first.
USUAL_NORMALISATIONS = (IMAGENET, FROM_MINUS_1_TO_1, FROM_0_TO_1, FROM_0_TO_255, _CLIP, _CAFFE)
# Like `tf.image.resize`, it has no antialiasing.
_TENSORFLOW: Interpolation = "opencv-linear"
_ON_WHITE = (Pad(colour=WHITE),)
# A camera trap prints the time and the temperature above or below its picture.
WITHOUT_INFO_BARS = Crop(kind="crop-height", keep=0.7, most_cut=400)


def as_grey(normalisation: dict[str, Any]) -> dict[str, Any]:
    return {name: (fmean(normalisation[name]),) * 3 for name in ("mean", "std")}


@dataclass(frozen=True)
class NamedPreprocessing:
    normalisation: dict[str, Any]
    interpolation: Interpolation
    # The crop's share of the resized image's shorter side. None squashes.
    crop_share: float | None = None
    channels: Channels = "rgb"
    # Whether the name means 224 pixels, for a model that takes any size.
    has_usual_size: bool = False
    steps: tuple[Step, ...] = ()

    @property
    def states(self) -> set[str]:
        """The fields that the user need not be asked for."""
        return {"mean", "std", "squash"} | ({"size"} if self.has_usual_size else set())

    def at(self, size: int, is_grey: bool) -> dict[str, Any]:
        """All the fields of a `Preprocessing` except its size."""
        return (as_grey(self.normalisation) if is_grey else self.normalisation) | {
            "channels": "grey" if is_grey else self.channels,
            "steps": self.steps,
            "resize": round(size / (self.crop_share or 1)),
            "resize_width": None,
            "squash": self.crop_share is None,
            "interpolation": self.interpolation,
            "resize_rounding": "down",
            "crop_rounding": "nearest",
        }


NAMED_PREPROCESSING: dict[PreprocessingName, NamedPreprocessing] = {
    "imagenet": NamedPreprocessing(IMAGENET, "bilinear", 224 / 256, has_usual_size=True),
    "imagenet-squash": NamedPreprocessing(IMAGENET, "bilinear", has_usual_size=True),
    "clip": NamedPreprocessing(_CLIP, "bicubic", 1, has_usual_size=True),
    "siglip": NamedPreprocessing(FROM_MINUS_1_TO_1, "bicubic"),
    "vit": NamedPreprocessing(FROM_MINUS_1_TO_1, "bilinear"),
    "keras": NamedPreprocessing(FROM_0_TO_255, _TENSORFLOW),
    "keras-0-1": NamedPreprocessing(FROM_0_TO_1, _TENSORFLOW),
    "keras-tf": NamedPreprocessing(FROM_MINUS_1_TO_1, _TENSORFLOW),
    "keras-caffe": NamedPreprocessing(_CAFFE, _TENSORFLOW, channels="bgr"),
    "keras-torch": NamedPreprocessing(IMAGENET, _TENSORFLOW),
    "wd14": NamedPreprocessing(FROM_0_TO_255, "bicubic", channels="bgr", steps=_ON_WHITE),
    "wd14-timm": NamedPreprocessing(FROM_MINUS_1_TO_1, "bicubic", channels="bgr", steps=_ON_WHITE),
    "joytag": NamedPreprocessing(_CLIP, "bicubic", steps=_ON_WHITE),
    # It turns off torchvision's antialiasing, which leaves OpenCV's filter.
    "speciesnet": NamedPreprocessing(FROM_0_TO_1, "opencv-linear", steps=(WITHOUT_INFO_BARS,)),
}
