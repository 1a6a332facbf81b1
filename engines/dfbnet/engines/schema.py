"""What checkpoints and bundles both say about a model."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

Fraction = Annotated[float, Field(ge=0, le=1)]


class Frozen(BaseModel):
    """Validated once, at the edge. An unknown field is an error, never dropped."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Preprocessing(Frozen):
    """The host cuts a `size`-pixel square; the network applies `(pixel / 255 - mean) / std`."""

    size: PositiveInt
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.size, self.size, 3)


class ModelCard(Frozen):
    name: str = Field(min_length=1)
    labels: tuple[str, ...] = Field(min_length=2)
    preprocessing: Preprocessing
    thresholds: tuple[Fraction, ...] = Field(min_length=1)

    @property
    def exits(self) -> int:
        return len(self.thresholds)
