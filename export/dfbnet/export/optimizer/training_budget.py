"""The time that training may take. Faster hardware does more in it."""

from dataclasses import dataclass
from typing import Self

# A minute for each thousand images that the search has.
_SECONDS_PER_IMAGE = 0.06
_LEAST_SECONDS, _MOST_SECONDS = 60, 3600


@dataclass
class TrainingBudget:
    # What is left.
    seconds: float
    # The most epochs, unless the model can score new views of the images.
    epochs: int

    @classmethod
    def of(cls, minutes: float | None, epochs: int, images: int) -> Self:
        usual = min(max(_LEAST_SECONDS, _SECONDS_PER_IMAGE * images), _MOST_SECONDS)
        return cls(usual if minutes is None else 60 * minutes, epochs)
