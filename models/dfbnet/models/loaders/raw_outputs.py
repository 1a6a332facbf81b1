"""Which of a model's outputs are served raw. They lie side by side, in one row for each image."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from dfbnet.engines.bundle.task_spec import RawOutput
from dfbnet.engines.errors import DfbnetError

# Every exit's buffers, every answer and every row of a job have room for them all.
MOST_NUMBERS = 16_384
_MOST_LISTED = 20


@dataclass(frozen=True)
class RawRequest:
    """Asks for the outputs of one number, and for these. With no names, it asks for all."""

    names: frozenset[str] = frozenset()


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
    wanted = [item for item in usable if item.size == 1 or item.name in asked.names]
    # If no name is the model's, the rules are refused later, unless --labels explains them.
    if not (wanted and asked.names):
        wanted = usable if not asked.names else [min(usable, key=lambda item: item.size)]
    if sum(item.size for item in wanted) > MOST_NUMBERS:
        raise DfbnetError(
            f"at most {MOST_NUMBERS:,} numbers are served for each image, and {model} gives "
            f"{listed(wanted)}. Name fewer with --also-return, or pool them in the model"
        )
    return RawChoice(tuple(wanted), tuple(item for item in usable if item not in wanted), unusable)


def listed(outputs: list[RawOutput]) -> str:
    each = [repr(item.name) + f" ({item.size:,} numbers)" * (item.size > 1) for item in outputs]
    more = len(each) - _MOST_LISTED
    return ", ".join(each[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
