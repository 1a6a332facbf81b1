"""How a task and its gate are stored. `runtime/tasks/` has what they do."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dfbnet.engines.validation import Fraction, Frozen, written_unless

# Softmax and the top class; sigmoids and the top class; sigmoids and a set of tags; no activation.
TaskKind: TypeAlias = Literal["one-label", "top-sigmoid", "multi-label", "raw"]
GateKind: TypeAlias = Literal["top-probability", "learned", "same-decision", "tag-overlap"]

# The classes of a model with raw outputs, and the second one's id.
FILTER_LABELS, KEPT = ("dropped", "kept"), 1


class Flag(Frozen):
    class_id: NonNegativeInt
    # With None, the flag is raised when its class is on top or, if multi-label, among the tags.
    above: float | None = Field(default=None, gt=0, lt=1)


class RawOutput(Frozen):
    name: str = Field(min_length=1)
    # How many numbers it has for each image.
    size: PositiveInt = 1


class Rule(Frozen):
    output: str
    # Which of that output's numbers.
    index: NonNegativeInt = 0
    comparison: Literal[">", "<"]
    value: FiniteFloat


class TaskSpec(Frozen):
    """What the user's code does with the scores."""

    kind: TaskKind = "one-label"
    flags: tuple[Flag, ...] = ()
    # One for all tags, or one for each.
    tag_thresholds: tuple[Fraction, ...] = ()
    # The other fields are from format 4. These are the confidence cuts, ascending.
    accept_above: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = written_unless(())
    # If raw: the outputs, in their order in a row of scores; and the rules that keep an image.
    outputs: tuple[RawOutput, ...] = written_unless(())
    rules: tuple[Rule, ...] = written_unless(())

    @property
    def has_sigmoids(self) -> bool:
        return self.kind in ("top-sigmoid", "multi-label")

    @property
    def is_raw(self) -> bool:
        return self.kind == "raw"

    @property
    def keeps_everything(self) -> bool:
        return self.is_raw and not self.rules

    @property
    def is_multi_label(self) -> bool:
        return self.kind == "multi-label"

    @property
    def has_tags(self) -> bool:
        """Whether an answer has a list of raised tags or flags."""
        return self.has_recall and not self.is_raw

    @property
    def has_recall(self) -> bool:
        """Whether `--min-recall` applies."""
        return self.is_multi_label or bool(self.flags)

    @property
    def curves_per_exit(self) -> int:
        return 2 if self.accept_above else len(self.rules)

    @property
    def answer_fields(self) -> tuple[str, ...]:
        """The keys that this task adds to an answer, and to a job's row."""
        has_key = {
            "tags": self.has_tags,
            "accepted": bool(self.accept_above),
            "band": len(self.accept_above) > 1,
            "kept": self.is_raw,
            "outputs": self.is_raw,
        }
        return tuple(key for key, has in has_key.items() if has)

    def cut_fields(self, confidence: float) -> dict[str, Any]:
        band = sum(confidence > cut for cut in self.accept_above)
        return {"accepted": band > 0} | ({"band": band} if len(self.accept_above) > 1 else {})

    @property
    def columns(self) -> dict[str, slice]:
        """Where each raw output lies in a row of scores."""
        ends = accumulate(item.size for item in self.outputs)
        pairs = zip(self.outputs, ends, strict=True)
        return {item.name: slice(end - item.size, end) for item, end in pairs}

    def named(self, row: Sequence[float]) -> dict[str, Any]:
        """Each raw output, as a number or a list."""
        parts = ((name, row[columns]) for name, columns in self.columns.items())
        return {name: part[0] if len(part) == 1 else part for name, part in parts}

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.is_multi_label != bool(self.tag_thresholds):
            raise ValueError("tag thresholds go with a multi-label task, and with no other")
        if len({flag.class_id for flag in self.flags}) < len(self.flags):
            raise ValueError("a class has two flags")
        if self.accept_above and (self.is_multi_label or self.is_raw):
            raise ValueError("a confidence cut needs a task with a top class")
        if [*self.accept_above] != sorted({*self.accept_above}):
            raise ValueError("the confidence cuts must ascend")
        return self

    @model_validator(mode="after")
    def _rules_fit(self) -> Self:
        sizes = {item.name: item.size for item in self.outputs}
        if self.is_raw != bool(sizes) or len(sizes) < len(self.outputs):
            raise ValueError("a raw task, and no other, has outputs, each with its own name")
        if any(rule.index >= sizes.get(rule.output, 0) for rule in self.rules):
            raise ValueError("a rule reads a number that is not among the outputs")
        if self.is_raw and self.flags != (Flag(class_id=KEPT),) * bool(self.rules):
            raise ValueError("a raw task's only flag is on the images that its rules keep")
        return self


class Curve(Frozen):
    """`slope * x + offset` is a log-odds. The task says of what, and what x is."""

    slope: FiniteFloat
    offset: FiniteFloat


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
    # For each early exit, with a confidence cut or rules. From format 4.
    curves: tuple[tuple[Curve, ...], ...] = written_unless(())
    # Only in a bundle, from format 4.
    guard: GuardSpec | None = written_unless(None)

    def with_guard(self, guard: GuardSpec | None) -> Self:
        return self.model_copy(update={"guard": guard})
