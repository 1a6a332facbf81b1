"""What `dfbnet calibrate` proved, and of which model."""

from typing import Literal, TypeAlias

from pydantic import Field, NonNegativeInt, PositiveInt

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.bundle.task_spec import GateSpec, TaskSpec
from dfbnet.engines.validation import Fraction, Frozen, written_unless

# The last is the share of the tags that either gives which not both give.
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
    # The part of the sample that the proof rests on, and the risk that was seen there.
    tested: PositiveInt
    observed: float
    # The groups of near-duplicates in each, which are the units of evidence. From format 4.
    groups: PositiveInt | None = written_unless(None)
    tested_groups: PositiveInt | None = written_unless(None)
    # One of the learner's repeated attempts, each of which has the whole chance of being wrong. So
    # `confidence` holds for no run of them, and only an error budget makes it safe to serve.
    provisional: bool = written_unless(False)
    min_recall: Fraction | None = written_unless(None)
    flags: tuple[FlagCount, ...] = written_unless(())
    # Only from format 3, which had no guard: the sample showed a class to collapse below these.
    laxest_thresholds: tuple[Fraction, ...] | None = written_unless(None)

    # It holds for exactly these.
    segments: tuple[str, ...]
    precision: str
    preprocessing: Preprocessing
    thresholds: tuple[float, ...]
    task: TaskSpec = written_unless(TaskSpec())
    gate: GateSpec = written_unless(GateSpec())
    # Photos are resized for it in this way, wherever it is served. Before format 3, by Pillow.
    resizing: Resizing = written_unless("exact")
    # What ran the proof. Another back end differs from it by rounding.
    backend: str | None = written_unless(None)
    # The GPU's JPEG decoder, if the proof covers it as well as the CPU's. From format 4.
    decoder: str | None = written_unless(None)
