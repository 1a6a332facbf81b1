"""What `optimize` returns, and prints as JSON."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from pydantic import Field

from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.task_spec import TaskSpec
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.class_losses import ClassLoss
from dfbnet.engines.jobs.end_to_end import EndToEnd
from dfbnet.engines.validation import Frozen


class NoGainError(DfbnetError):
    """Says why there will be no new exits. `optimize` then falls back on what it can serve."""


class BranchSummary(Frozen):
    """A branch as the only early exit, on held-out images."""

    description: str
    # The time up to its answer, as a share of the full model's.
    cost: float
    agreement: float
    speedup: float


class BodyProfile(Frozen):
    """What a branch's cost depends on."""

    # The name of a small pretrained network. Others are made of the model.
    small_network: str | None = None
    # The height that it resizes the image to.
    size: int | None = None
    # Its multiply-adds from the pixels on, as a share of the full model's.
    work: float
    int8: bool = False


class OtherBound(Frozen):
    """What the same exits would give at a bound that was not asked for, and is not certified."""

    bound: float
    # For a filter, whose speed rests on this.
    min_recall: float | None = None
    speedup: float


class Optimized(Frozen):
    bundle: Path
    thresholds: tuple[float, ...]
    # Against the model as it is; and against the model in int8 alone, where that could be timed.
    speedup: float
    speedup_over_int8: float | None = None
    other_bounds: tuple[OtherBound, ...] = ()
    # An extrapolation. None if this run made no exits.
    speedup_with_twice_the_images: float | None = None
    # The speed-up from the sample's files to answers, on this machine. None if it was not timed.
    end_to_end_speedup: float | None = None
    end_to_end: EndToEnd | None = None
    # The early-exit rate: the share of images that never reach the model or a copy of it.
    # None for an earlier bundle.
    spared: float | None = 0
    # The share of the search's answers that int8 alone changed, or why it was not tried.
    int8_disagreement: float | None = None
    int8_obstacle: str | None = None
    # The best plan is no cascade: the model's int8 copy answers every image.
    int8_alone: bool = False
    # False if the machine was too busy for the speed-ups to be trusted.
    timing_is_steady: bool = True
    # The speed-ups come from a table of costs, and were not timed.
    is_forecast: bool = False
    # If no new exit pays, `obstacle` says why. The bundle is then the model alone, with no
    # certificate, or else the one that was there, if it proves this goal. These are its figures.
    certificate: Certificate | None
    obstacle: str
    kept_earlier_bundle: bool = False
    # The exits began as those of an earlier version of the model.
    warm_start: bool = False
    # The early exits that this run made.
    exits: tuple[str, ...]
    exit_profiles: tuple[BodyProfile, ...] = ()
    # By exit, with fusion last.
    exit_ratios: tuple[float, ...]
    tried: tuple[BranchSummary, ...]
    backend: str
    device: str
    precision: str
    batch_size: int
    # With `expect`: how many of its answers differ from the full model's, and of how many.
    expected_answers: tuple[int, int] | None
    # How many images were left out, as their scores were not finite.
    skipped_images: int = 0
    task: TaskSpec = TaskSpec()
    # The model does not name its activation, and `--one-label` chose a softmax.
    softmax_assumed: bool = False
    # Which of the model's outputs was taken, and anything about its file that costs speed.
    model_notes: tuple[str, ...] = ()
    # The classes that lose most, on the images of the sample that no branch had learnt from.
    class_losses: tuple[ClassLoss, ...] = ()
    # For usual confidence cuts that were not stated: the share of answers that crossed each.
    crossings: dict[float, float] = Field(default_factory=dict)

    @property
    def setting(self) -> str:
        if self.is_forecast:
            return "a forecast from a table of costs"
        queue = ", on a full queue" if self.batch_size > 1 else ""
        return (
            f"timed with {self.backend} on {self.device}, in {self.precision}, "
            f"at batch {self.batch_size}{queue}"
        )


def early_exit_rate(profiles: Sequence[BodyProfile], exit_ratios: Sequence[float]) -> float:
    """The share of images that leave before any part of the model runs, or any copy of it."""
    return sum(exit_ratios[: len(list(takewhile(lambda item: item.small_network, profiles)))])
