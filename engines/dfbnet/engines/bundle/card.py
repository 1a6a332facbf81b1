"""What checkpoints and bundles both say about a model."""

from typing import Literal, Self, TypeAlias

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from dfbnet.engines.validation import Fraction, Frozen

Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic", "lanczos"]


class Preprocessing(Frozen):
    """The host cuts a `size`-pixel square; the network applies `(pixel / 255 - mean) / std`."""

    size: PositiveInt
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    # The shorter side is scaled to this before the cut. Without it, the cut is the largest square.
    resize: PositiveInt | None = None
    # Scale both sides, whatever that does to the aspect ratio.
    squash: bool = False
    interpolation: Interpolation = "bicubic"

    @model_validator(mode="after")
    def _cut_fits(self) -> Self:
        if self.resize is not None and self.resize < self.size:
            raise ValueError(f"resize ({self.resize}) must be at least size ({self.size})")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.size, self.size, 3)


class ModelCard(Frozen):
    name: str = Field(min_length=1)
    labels: tuple[str, ...] = Field(min_length=2)
    # None, or a second name for each class that a folder may have, such as its WordNet id.
    aliases: tuple[str, ...] = ()
    preprocessing: Preprocessing
    thresholds: tuple[Fraction, ...] = Field(min_length=1)

    @property
    def exits(self) -> int:
        return len(self.thresholds)

    @model_validator(mode="after")
    def _aliases_fit(self) -> Self:
        if len(self.aliases) not in (0, len(self.labels)):
            raise ValueError("there must be one alias per label, or none")
        return self
