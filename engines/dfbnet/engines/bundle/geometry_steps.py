"""The steps of a model's geometry, besides its resize and centre crop; and how users write them."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias, get_args

from PIL import ImageColor
from pydantic import Field, PositiveInt

from dfbnet.engines.validation import Frozen, written_unless

_Level: TypeAlias = Annotated[int, Field(ge=0, le=255)]
Colour: TypeAlias = tuple[_Level, _Level, _Level]
CropKind: TypeAlias = Literal["crop-height", "crop-width", "crop-square"]
# Before the resize, to the input's aspect ratio; after a resize that fits the whole image in; or
# after the usual resize, where that is smaller than the centre crop.
PadKind: TypeAlias = Literal["pad", "letterbox", "border"]

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
NO_STEPS = "none"


class Crop(Frozen):
    """Keeps the middle of the image, before it is resized."""

    kind: CropKind
    # Up to 1, a share of that side, or of the shorter one for a square. Above 1, pixels.
    keep: float = Field(1, gt=0, allow_inf_nan=False)
    # The most pixels that are cut off a side, at both ends together.
    most_cut: PositiveInt | None = written_unless(None)

    @property
    def counts_pixels(self) -> bool:
        return self.keep > 1 or self.most_cut is not None

    def kept_of(self, side: int) -> int:
        kept = int(self.keep if self.keep > 1 else side * self.keep)
        return max(1, min(kept, side), side - (self.most_cut or side))

    def __str__(self) -> str:
        return f"{self.kind}={self.keep:g}" + (f",{self.most_cut}" if self.most_cut else "")


class Pad(Frozen):
    """Centres the image on a plain colour. An odd pixel goes to the right, or below."""

    kind: PadKind = "pad"
    colour: Colour

    @property
    def colour_name(self) -> str:
        names: dict[Colour, str] = {WHITE: "white", BLACK: "black"}
        return names.get(self.colour) or ",".join(map(str, self.colour))

    def __str__(self) -> str:
        return f"{self.kind}={self.colour_name}"


Step: TypeAlias = Crop | Pad


def as_colour(fractions: Sequence[float]) -> Colour:
    red, green, blue = (min(max(round(255 * value), 0), 255) for value in fractions)
    return red, green, blue


def parse_colour(text: str) -> Colour:
    """Raises `ValueError`."""
    levels = re.findall(r"\d+", text) if re.fullmatch(r"[\d\s,()\[\]]+", text) else []
    if len(levels) in (1, 3) and max(map(int, levels)) <= 255:
        red, green, blue = map(int, (levels * 3)[:3])
        return red, green, blue
    try:
        return ImageColor.getrgb(text)[:3]
    except ValueError:
        raise ValueError(
            f"{text!r} is no colour; write a name such as white, or R,G,B from 0 to 255"
        ) from None


def parse_steps(text: str) -> tuple[Step, ...]:
    """The inverse of `format_steps`. Raises `ValueError`."""
    steps = () if text == NO_STEPS else tuple(map(_step, re.sub(r",\s+", ",", text).split()))
    check_order(steps)
    return steps


def format_steps(steps: Sequence[Step]) -> str:
    return " ".join(map(str, steps)) or NO_STEPS


def check_order(steps: Sequence[Step]) -> None:
    if any(isinstance(step, Pad) for step in steps[:-1]):
        raise ValueError("a step that pads must be the last")


def _step(word: str) -> Step:
    kind, _, value = word.partition("=")
    if kind in get_args(PadKind):
        return Pad.model_validate({"kind": kind, "colour": parse_colour(value)})
    keep, _, most_cut = value.partition(",")
    try:
        fields = {
            "kind": kind,
            "keep": keep or (kind == "crop-square"),
            "most_cut": most_cut or None,
        }
        return Crop.model_validate(fields)
    except ValueError:
        raise ValueError(
            f"{word!r} is no step; write such as crop-height=0.7, crop-width=0.9, crop-square, "
            "pad=white, letterbox=black or border=black"
        ) from None
