"""What `dfbnet calibrate` proved, and of which model."""

from typing import Literal, TypeAlias

from pydantic import Field, PositiveInt

from dfbnet.engines.bundle.card import Preprocessing, written_unless
from dfbnet.engines.validation import Frozen

Risk: TypeAlias = Literal["disagreement", "accuracy_loss"]
Resizing: TypeAlias = Literal["exact", "quick"]


class Certificate(Frozen):
    """With probability `confidence`, `risk` is at most `bound` on traffic like the sample."""

    risk: Risk
    bound: float = Field(gt=0, lt=1)
    confidence: float = Field(gt=0, lt=1)
    sample_size: PositiveInt
    # The part of the sample that the proof rests on, and the risk that was seen there.
    tested: PositiveInt
    observed: float

    # It holds for exactly these.
    segments: tuple[str, ...]
    precision: str
    preprocessing: Preprocessing
    thresholds: tuple[float, ...]
    # Photos are resized for it in this way, wherever it is served. Before format 3, by Pillow.
    resizing: Resizing = written_unless("exact")
    # What ran the proof. Another back end differs from it by rounding.
    backend: str | None = written_unless(None)
