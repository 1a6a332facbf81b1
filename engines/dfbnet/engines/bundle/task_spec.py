"""How a task and its gate are stored. `runtime/task.py` has what they do."""

from typing import Literal, Self, TypeAlias

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveFloat, model_validator

from dfbnet.engines.validation import Fraction, Frozen, written_unless

# Softmax and the top class; sigmoids and the top class; sigmoids and a set of tags.
TaskKind: TypeAlias = Literal["one-label", "top-sigmoid", "multi-label"]
GateKind: TypeAlias = Literal["top-probability", "learned", "same-decision", "tag-overlap"]


class Flag(Frozen):
    class_id: NonNegativeInt
    # With None, the flag is raised when its class is on top or, if multi-label, among the tags.
    above: float | None = Field(default=None, gt=0, lt=1)


class TaskSpec(Frozen):
    """What the user's code does with the scores."""

    kind: TaskKind = "one-label"
    flags: tuple[Flag, ...] = ()
    # One for all tags, or one for each.
    tag_thresholds: tuple[Fraction, ...] = ()

    @property
    def has_sigmoids(self) -> bool:
        return self.kind != "one-label"

    @property
    def is_multi_label(self) -> bool:
        return self.kind == "multi-label"

    @property
    def has_tags(self) -> bool:
        """Whether an answer has a list of raised tags or flags."""
        return self.is_multi_label or bool(self.flags)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.is_multi_label != bool(self.tag_thresholds):
            raise ValueError("tag thresholds go with a multi-label task, and with no other")
        if len({flag.class_id for flag in self.flags}) < len(self.flags):
            raise ValueError("a class has two flags")
        return self


class GateWeights(Frozen):
    """One exit's learned gate. `runtime/learned_gate.py` says what each of these multiplies."""

    bias: FiniteFloat
    odds: FiniteFloat
    margin: FiniteFloat
    lead: FiniteFloat
    spread: FiniteFloat
    same_top: FiniteFloat
    earlier_odds: FiniteFloat


class GuardedClass(Frozen):
    class_id: NonNegativeInt
    # An early exit passes an image on if this class scores at least `cut` but is not the answer.
    cut: Fraction


class GuardSpec(Frozen):
    """The classes that collapsed in the sample. `calibration/class_guard.py` chooses them."""

    classes: tuple[GuardedClass, ...] = Field(min_length=1)
    # For each early exit. An image whose gate is at most this is left to the next exit.
    floors: tuple[Fraction, ...]

    @property
    def cuts(self) -> dict[int, float]:
        return {item.class_id: item.cut for item in self.classes}


class GateSpec(Frozen):
    """What an exit's threshold is compared with."""

    kind: GateKind = "top-probability"
    # For each early exit: the factor by which the gate multiplies its margins, in logits.
    sharpness: tuple[PositiveFloat, ...] = ()
    # For each flag: the cost of losing it once, in changed answers.
    flag_weights: tuple[PositiveFloat, ...] = ()
    # For each early exit, if the gate is learned.
    weights: tuple[GateWeights, ...] = written_unless(())
    # Only in a bundle, from format 4.
    guard: GuardSpec | None = written_unless(None)

    def with_guard(self, guard: GuardSpec | None) -> Self:
        return self.model_copy(update={"guard": guard})
