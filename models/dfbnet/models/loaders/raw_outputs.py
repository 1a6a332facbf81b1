"""Which of a model's outputs are served raw. They lie side by side, in one row for each image."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dfbnet.engines.bundle.task_spec import RawOutput
from dfbnet.engines.errors import DfbnetError

# Every exit's buffers, every answer and every row of a job have room for them all.
MOST_NUMBERS = 16_384
# An output with more numbers is features, and not scores, unless the user says so.
MOST_NAMED = 32
_MOST_LISTED = 20


@dataclass(frozen=True)
class RawRequest:
    """Asks for the outputs of one number, and for those that are named. With no name, for all."""

    # The names in the rules, which may be labels; and in `--also-return`.
    read: frozenset[str] = frozenset()
    returned: frozenset[str] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.read | self.returned


# For a classifier: the name or position of the output with its scores, or None to find it.
OutputRequest: TypeAlias = str | RawRequest | None


@dataclass(frozen=True)
class RawChoice:
    outputs: tuple[RawOutput, ...]
    left_out: tuple[RawOutput, ...] = ()
    # The names of the outputs that hold no floats, such as class ids.
    unusable: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.outputs]

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.unusable:
            return ()
        return (f"its outputs {', '.join(self.unusable)} hold no floats, and are left out",)


def choose_raw(
    model: str, shapes: Mapping[str, tuple[int, ...] | None], asked: RawRequest
) -> RawChoice:
    """`shapes` has each output's for one image, or None if it holds no floats."""
    sizes = {name: math.prod(shape) for name, shape in shapes.items() if shape is not None}
    usable = [RawOutput(name=name, size=size) for name, size in sizes.items() if size]
    unusable = tuple(name for name in shapes if not sizes.get(name))
    if not usable or asked.names & {*unusable}:
        named = min(asked.names & {*unusable} or unusable)
        raise DfbnetError(
            f"the output {named!r} of {model} holds no floats, so it cannot be served"
        )
    wanted = [i for i in usable if i.size == 1 or i.name in asked.names or not asked.names]
    if asked.read - {*sizes} and all(item.size > 1 for item in usable):
        # Those names can only be labels, for the numbers of one output.
        if not (scores := labelled_output(usable, asked.returned)):
            raise DfbnetError(
                f"--keep-if {min(asked.read - {*sizes})} names no output of {model}, which has "
                f"{listed(usable)}. Name a number of one, such as {usable[0].name}[0]"
            )
        wanted = [item for item in usable if item in (*wanted, scores)]
    if not wanted:
        raise DfbnetError(f"--also-return names no output of {model}, which has {listed(usable)}")
    if sum(item.size for item in wanted) > MOST_NUMBERS:
        raise DfbnetError(
            f"at most {MOST_NUMBERS:,} numbers are served for each image, and {model} gives "
            f"{listed(wanted)}. Name fewer with --also-return, or pool them in the model"
        )
    return RawChoice(tuple(wanted), tuple(item for item in usable if item not in wanted), unusable)


def labelled_output(outputs: Sequence[RawOutput], returned: Collection[str]) -> RawOutput | None:
    """The output whose numbers the labels name, unless two are as likely."""
    unreturned = [item for item in outputs if item.name not in returned]
    few = [item for item in unreturned if item.size <= MOST_NAMED]
    return next((found[0] for found in (outputs, unreturned, few) if len(found) == 1), None)


def listed(outputs: Sequence[RawOutput]) -> str:
    each = [repr(item.name) + f" ({item.size:,} numbers)" * (item.size > 1) for item in outputs]
    more = len(each) - _MOST_LISTED
    return ", ".join(each[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
