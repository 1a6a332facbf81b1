"""A model's preprocessing: as published, overridden by the user's options."""

import re
import shlex
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import ValidationError

from dfbnet.engines.bundle.geometry_steps import NO_STEPS, Colour, Crop, Pad, Step, format_steps
from dfbnet.engines.bundle.model_metadata import Channels, Interpolation, Preprocessing, Rounding
from dfbnet.engines.cli.settings import as_words
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.validation import first_problem
from dfbnet.models.loaders.named_preprocessing import (
    IMAGENET,
    NAMED_PREPROCESSING,
    PreprocessingName,
    as_grey,
)
from dfbnet.models.loaders.questions import Question

Triple = tuple[float, float, float]

# For running a model before its preprocessing is known. The defaults are torchvision's.
_PROVISIONAL: dict[str, Any] = IMAGENET | {"size": 224, "interpolation": "bilinear"}
# The likeliest preprocessing. Keras puts the channels last.
_TORCHVISION = "imagenet", "Resize(256), CenterCrop(224), and ImageNet's mean and std"
_KERAS = "keras", "tf.image.resize, and RGB from 0 to 255"


@dataclass(frozen=True)
class PreprocessingOptions:
    """None leaves a field as the model has it."""

    size: int | None = None
    width: int | None = None
    steps: tuple[Step, ...] | None = None
    # A last step that pads.
    pad: Colour | None = None
    resize: int | None = None
    squash: bool | None = None
    interpolation: Interpolation | None = None
    resize_rounding: Rounding | None = None
    crop_rounding: Rounding | None = None
    mean: Triple | None = None
    std: Triple | None = None
    channels: Channels | None = None
    # The fields above override it.
    preprocessing: PreprocessingName | None = None

    @classmethod
    def of(cls, other: object) -> Self:
        """From anything that has these fields, such as the settings or a `Preprocessing`."""
        return cls(**{name: getattr(other, name, None) for name in vars(cls())})

    @property
    def is_whole(self) -> bool:
        """Whether the options describe a whole pipeline, and not just a change to the model's."""
        return bool(self.preprocessing or (self.mean and self.std and self.states_a_cut))

    @property
    def states_a_cut(self) -> bool:
        return self.pads or (self.resize, self.squash, self.preprocessing) != (None, None, None)

    @property
    def pads(self) -> bool:
        """Whether the options fit the whole image in, which leaves nothing to crop or squash."""
        last = self.steps[-1].kind if self.steps else None
        return self.pad is not None or last in ("pad", "letterbox")

    def cut(self, own: tuple[int, int]) -> tuple[int, int]:
        return self.size or own[0], self.width or self.size or own[1]

    def over(self, **published: Any) -> Preprocessing:
        """`published` has the fields of a `Preprocessing`."""
        own = (published["size"], published.get("width") or published["size"])
        given = {name: value for name, value in vars(self).items() if value is not None}
        if name := given.pop("preprocessing", None):
            published |= NAMED_PREPROCESSING[name].at(own[0], published.get("channels") == "grey")
            # `--resize` alone means a centre crop.
            published["squash"] &= self.resize is None
        height, width = self.cut(own)
        fields: dict[str, Any] = published | {
            "size": height,
            "width": None if width == height else width,
        }
        given["steps"] = self._steps_over(published.get("steps", ()))
        if self.pads:
            given.setdefault("squash", True)
        if given.keys() & {"size", "width", "resize", "squash"}:
            # The margin keeps its share. `--squash` means `Resize((h, w))`, which leaves none.
            resize = None if self.squash or self.pads else published.get("resize")
            if resize and not any(isinstance(step, Pad) for step in given["steps"]):
                resize = max(resize, own[0])
            fields["resize"] = round(resize * height / own[0]) if resize else height
            fields["resize_width"] = None
        if given.get("channels", published.get("channels")) == "grey":
            fields |= as_grey(fields)
        fields |= {name: value for name, value in given.items() if name not in ("width", "pad")}
        try:
            return Preprocessing(**fields)
        except ValidationError as error:
            raise DfbnetError(f"the preprocessing is not valid: {first_problem(error)}") from error

    def _steps_over(self, published: tuple[Step, ...]) -> tuple[Step, ...]:
        steps = published if self.steps is None else self.steps
        crops = tuple(step for step in steps if isinstance(step, Crop))
        if self.pad is not None:
            return (*crops, Pad(colour=self.pad))
        # A name's padding is the user's own choice, and so `--squash` or a crop step leaves it.
        if self.preprocessing and self.squash is not False and self.steps in (None, crops or None):
            return (*crops, *(step for step in published if isinstance(step, Pad)))
        return crops if self.squash is not None and self.steps is None else steps

    def over_file(
        self,
        name: str,
        shape: tuple[int | None, int | None, int | None],
        declared: dict[str, Any] | None = None,
        implied: dict[str, Any] | None = None,
        channels_last: bool = False,
    ) -> tuple[Preprocessing, tuple[Question, ...]]:
        """For a model that states only its input's channels, height and width, or not even those.

        `declared` has any fields of a `Preprocessing` that it does state. `implied` is the mean and
        std that an integer input implies, which overrides them. The result is provisional as long
        as there is a question.
        """
        (channels, height, width), declared, implied = shape, declared or {}, implied or {}
        if channels not in (1, 3, None):
            raise DfbnetError(f"{name} takes {channels} channels, and dfbnet gives RGB or grey")
        fields = _PROVISIONAL | declared
        fields = {"resize": fields["size"]} | fields
        # A size that is written into the graph wins, and any margin keeps its share.
        sized = PreprocessingOptions(
            size=height, width=width, channels="grey" if channels == 1 else None
        )
        own = PreprocessingOptions().over(**fields)
        if (sized.cut(own.cut), channels or 3) != (own.cut, own.shape[2]):
            own = sized.over(**fields)
        options = replace(self, **{key: getattr(self, key) or implied[key] for key in implied})
        preprocessing = options.over(**dict(own))
        given = (preprocessing.shape[2], *preprocessing.cut)
        if any(own not in (None, mine) for own, mine in zip(shape, given, strict=True)):
            raise DfbnetError(
                f"{name} takes channels, height and width of {shape}, but the options say {given}; "
                "leave out --size, --width and --channels"
            )
        known = {*declared, *(field for field, value in vars(options).items() if value is not None)}
        if self.pads:
            known.add("squash")
        if self.preprocessing:
            known |= NAMED_PREPROCESSING[self.preprocessing].states
        return preprocessing, _questions(
            known | ({"size"} if height else set()), preprocessing, channels_last
        )


def _questions(
    known: set[str], preprocessing: Preprocessing, channels_last: bool
) -> tuple[Question, ...]:
    questions, missing = [], {}
    if "size" not in known:
        text = "Image size: the model does not say what size its images have. Pass --size"
        questions.append(Question(text, {"size": preprocessing.size}, is_about_preprocessing=True))
    if not {"resize", "squash"} & known:
        missing["resized"] = "--squash (or --resize N for a centre crop, or --pad COLOUR)"
    if not {"mean", "std"} <= known:
        missing["normalised"] = "--mean and --std"
    if missing:
        name, meaning = _KERAS if channels_last else _TORCHVISION
        text = (
            f"Preprocessing: the model does not say how images are {' or '.join(missing)}. "
            f"Pass {', '.join(missing.values())}. Or pass --expect with a CSV file of your own "
            "pipeline's answers, from which dfbnet finds it. Or pass --preprocessing with one of "
            f"{', '.join(NAMED_PREPROCESSING)}. `{name}` is {meaning}"
        )
        # A named preprocessing would replace the mean and std that the file declares.
        likeliest: dict[str, Any] = (
            {"preprocessing": name} if "normalised" in missing else {"squash": True}
        )
        questions.append(Question(text, likeliest, is_about_preprocessing=True))
    return tuple(questions)


def as_options(preprocessing: Preprocessing) -> str:
    """The options that give this preprocessing, whatever the model's own is."""
    values = {
        "size": preprocessing.size,
        "width": preprocessing.width,
        "steps": shlex.quote(format_steps(preprocessing.steps)) if preprocessing.steps else None,
        "resize": preprocessing.scaled[0],
        "squash" if preprocessing.squash else "crop": True,
        "resize_rounding": preprocessing.resize_rounding,
        "crop_rounding": preprocessing.crop_rounding,
        "interpolation": preprocessing.interpolation,
        "mean": tuple(f"{value:.6g}" for value in preprocessing.mean),
        "std": tuple(f"{value:.6g}" for value in preprocessing.std),
        "channels": preprocessing.channels,
    }
    return " ".join(as_words(values))


def differing_options(preprocessing: Preprocessing, other: Preprocessing) -> str:
    """The options that give `preprocessing`, except those that `other` shares."""
    own, others = (re.split(" (?=--)", as_options(item)) for item in (preprocessing, other))
    own += [f"--steps {NO_STEPS}"] * bool(other.steps and not preprocessing.steps)
    return " ".join(option for option in own if option not in others)
