"""How a network is trained."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.validation import Fraction, Frozen
from dfbnet.models.networks.architecture import Architecture


class Augmentation(Frozen):
    shift: NonNegativeInt
    # Each factor is drawn log-uniformly between its inverse and itself.
    scale: float = Field(ge=1)
    aspect_ratio: float = Field(ge=1)
    # Resampling blurs small images, so a short run does better with some left sharp.
    stretched_share: Fraction = 1
    # The side of a square, placed at random, that is painted grey (DeVries and Taylor, 2017).
    cutout: NonNegativeInt = 0


class Phase(Frozen):
    """A run of epochs with one schedule of the learning rate."""

    # "main stream" is the paper's name for the full model.
    trains: Literal["main stream", "all exits", "branches"]
    epochs: PositiveInt
    learning_rate: PositiveFloat
    # Linearly to zero, or by a factor of ten after a half and after three quarters.
    decay: Literal["linear", "steps"] = "linear"
    # The epochs over which the rate first rises from zero.
    warm_up: NonNegativeFloat = 0

    def rate_share(self, epochs_done: float) -> float:
        done = epochs_done / self.epochs
        share = 1 - done if self.decay == "linear" else 0.1 ** ((done >= 0.5) + (done >= 0.75))
        # A run that `--epochs` has shortened must not spend all its time warming up.
        warm_up = min(self.warm_up, self.epochs / 10)
        return share * epochs_done / warm_up if epochs_done < warm_up else share


class Preset(Frozen):
    name: str = Field(min_length=1)
    architecture: Architecture
    preprocessing: Preprocessing
    augmentation: Augmentation
    phases: tuple[Phase, ...] = Field(min_length=1)
    optimiser: Literal["sgd", "muon"]
    batch_size: PositiveInt
    weight_decay: NonNegativeFloat = 0
    label_smoothing: Fraction = 0
    # The share of a branch's loss that comes from the full model's scores, not the label.
    distillation: Fraction = 0
    # The share of each batch, the hardest for exit 1, that the deeper exits also train on.
    hard_share: float = Field(default=1, gt=0, le=1)
    held_out_share: float = Field(default=0.1, gt=0, lt=1)
    # What the default thresholds may cost against the full model.
    max_accuracy_loss: Fraction = 0.003
    seed: int = 0

    @model_validator(mode="after")
    def _phases_can_run(self) -> Self:
        if self.architecture.exits == 1 and any(p.trains == "branches" for p in self.phases):
            raise ValueError("a phase trains the branches, but the architecture has none")
        return self

    @property
    def epochs(self) -> int:
        return sum(phase.epochs for phase in self.phases)

    def with_epochs(self, total: int) -> Self:
        """The same preset in `total` epochs, shared between the phases as before."""
        if total < len(self.phases):
            raise DfbnetError(f"{self.name} needs an epoch for each of {len(self.phases)} phases")
        spare = total - len(self.phases)
        extras = [spare * phase.epochs // self.epochs for phase in self.phases]
        extras[0] += spare - sum(extras)
        phases = tuple(
            phase.model_copy(update={"epochs": 1 + extra})
            for phase, extra in zip(self.phases, extras, strict=True)
        )
        return self if total == self.epochs else self.model_copy(update={"phases": phases})
