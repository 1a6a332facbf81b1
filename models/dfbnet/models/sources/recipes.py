"""A model's preprocessing: as published or assumed, with the user's flags laid over it."""

import logging
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from pydantic import ValidationError

from dfbnet.engines.bundle.card import Channels, CropRounding, Interpolation, Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.validation import first_problem

log = logging.getLogger(__name__)

Triple = tuple[float, float, float]

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
FROM_0_TO_1 = {"mean": (0.0,) * 3, "std": (1.0,) * 3}
FROM_0_TO_255 = {"mean": (0.0,) * 3, "std": (1 / 255,) * 3}
_USUAL_SIZE = 224


@dataclass(frozen=True)
class RecipeFlags:
    """None leaves a field as the model has it."""

    size: int | None = None
    width: int | None = None
    resize: int | None = None
    squash: bool | None = None
    interpolation: Interpolation | None = None
    crop_rounding: CropRounding | None = None
    mean: Triple | None = None
    std: Triple | None = None
    channels: Channels | None = None

    @classmethod
    def of(cls, recipe: Preprocessing) -> Self:
        return cls(**{name: getattr(recipe, name) for name in vars(cls())})

    def cut(self, own: tuple[int, int]) -> tuple[int, int]:
        return self.size or own[0], self.width or self.size or own[1]

    def over(self, **published: Any) -> Preprocessing:
        """`published` has the fields of a `Preprocessing`."""
        own = (published["size"], published.get("width") or published["size"])
        given = {name: value for name, value in vars(self).items() if value is not None}
        height, width = self.cut(own)
        fields: dict[str, Any] = published | {
            "size": height,
            "width": None if width == height else width,
        }
        if given.keys() & {"size", "width", "resize", "squash"}:
            # The margin keeps its share. `--squash` means `Resize((h, w))`, which leaves none.
            resize = None if self.squash else published.get("resize")
            fields["resize"] = round(resize * height / own[0]) if resize else height
            fields["resize_width"] = None
        if given.get("channels", published.get("channels")) == "grey":
            fields |= {name: (fmean(fields[name]),) * 3 for name in ("mean", "std")}
        fields |= {name: value for name, value in given.items() if name != "width"}
        try:
            return Preprocessing(**fields)
        except ValidationError as error:
            raise DfbnetError(f"the preprocessing is not valid: {first_problem(error)}") from error

    def require_a_cut(self, name: str, reason: str) -> None:
        if self.squash is None:
            raise DfbnetError(
                f"dfbnet cannot prepare images as {name} does: {reason}. To take the nearest way, "
                "pass --crop or --squash, and --expect to see what that changes"
            )

    def over_assumed(
        self,
        name: str,
        shape: tuple[int | None, int | None, int | None],
        levels: dict[str, Any] = IMAGENET,
    ) -> Preprocessing:
        """For a model that tells only its input's channels, height and width, or not even those."""
        channels, height, width = shape
        if channels not in (1, 3, None):
            raise DfbnetError(f"{name} takes {channels} channels, and dfbnet gives RGB or grey")
        size = height or _USUAL_SIZE
        recipe = self.over(
            **levels,
            size=size,
            width=width,
            resize=size,
            interpolation="bilinear",
            channels="grey" if channels == 1 else "rgb",
        )
        given = (recipe.shape[2], *recipe.cut)
        if any(own not in (None, mine) for own, mine in zip(shape, given, strict=True)):
            raise DfbnetError(
                f"{name} takes channels, height and width of {shape}, but the flags say {given}; "
                "leave out --size, --width and --channels"
            )
        if None in (self.mean, self.std) or (self.resize is None and self.squash is None):
            log.warning(
                "%s does not say how its images are prepared, so what you left out is assumed; "
                "--expect checks that",
                name,
            )
        return recipe


def as_flags(recipe: Preprocessing) -> str:
    """The flags that give this recipe, whatever the model's own is."""
    flags = [f"--size {recipe.size}"]
    if recipe.width:
        flags.append(f"--width {recipe.width}")
    flags += [
        f"--resize {recipe.scaled[0]}",
        "--squash" if recipe.squash else "--crop",
        f"--crop-rounding {recipe.crop_rounding}",
        f"--interpolation {recipe.interpolation}",
        "--mean {:.6g} {:.6g} {:.6g}".format(*recipe.mean),
        "--std {:.6g} {:.6g} {:.6g}".format(*recipe.std),
        f"--channels {recipe.channels}",
    ]
    return " ".join(flags)
