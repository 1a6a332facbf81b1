"""What `optimize` or `calibrate` proved, and for which model."""

from typing import Literal, TypeAlias

from pydantic import Field, NonNegativeInt, PositiveInt

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.bundle.task_spec import GateSpec, TaskSpec
from dfbnet.engines.validation import Fraction, Frozen, written_unless

# tag_mismatch = 1 - |A & B| / |A | B|, for the cascade's and the full model's sets of tags.
Risk: TypeAlias = Literal["disagreement", "accuracy_loss", "tag_mismatch"]
Resizing: TypeAlias = Literal["exact", "quick"]


class FlagCount(Frozen):
    label: str
    # The images that the full model flags, and those of them that the cascade does not.
    flagged: NonNegativeInt
    lost: NonNegativeInt

    def __str__(self) -> str:
        return f"{self.label} {self.flagged - self.lost:,} of {self.flagged:,}"


class Certificate(Frozen):
    """With probability `confidence`, `risk` is at most `bound` on traffic like the sample.

    With that same probability, every flag's recall is at least `min_recall` as well.
    """

    risk: Risk
    bound: float = Field(gt=0, lt=1)
    confidence: float = Field(gt=0, lt=1)
    sample_size: PositiveInt
    # The size of the test set, and the risk that was observed on it.
    tested: PositiveInt
    observed: float
    # The groups of near-duplicates in the sample and in the test set. From format 4.
    groups: PositiveInt | None = written_unless(None)
    tested_groups: PositiveInt | None = written_unless(None)
    # Made by the learner, whose every attempt has a chance of 1 - `confidence` of being wrong. The
    # chances add up, so only an error budget makes this certificate safe to serve.
    provisional: bool = written_unless(False)
    min_recall: Fraction | None = written_unless(None)
    flags: tuple[FlagCount, ...] = written_unless(())
    # A stored key of format 3 only, which had no guard: a class collapsed below these thresholds.
    laxest_thresholds: tuple[Fraction, ...] | None = written_unless(None)

    # The certificate holds for exactly these values.
    segments: tuple[str, ...]
    precision: str
    preprocessing: Preprocessing
    thresholds: tuple[float, ...]
    task: TaskSpec = written_unless(TaskSpec())
    gate: GateSpec = written_unless(GateSpec())
    # How images are resized wherever the bundle is served. Before format 3, always by Pillow.
    resizing: Resizing = written_unless("exact")
    # The back end that ran the proof. Others differ from it by rounding.
    backend: str | None = written_unless(None)
    # The GPU's JPEG decoder, if the proof covers it as well as the CPU's. From format 4.
    decoder: str | None = written_unless(None)
