"""Someone else's network, as a checkpoint stores it: a list of PyTorch's ATen operators.

Neither the code nor the library that defined the network is needed to open it again, and it holds
no pickle.
"""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import JsonValue, model_validator

from dfbnet.engines.validation import Frozen

# The one value that every step may read: the number of rows in the input.
BATCH = "batch"


class OperatorCall(Frozen):
    """An argument is plain JSON, or `{"value": name}`, `{"torch": name}` or `{"float": "inf"}`."""

    name: str
    operator: str
    args: list[JsonValue]
    kwargs: dict[str, JsonValue] = {}  # noqa: RUF012

    @property
    def reads(self) -> set[str]:
        return set(_names_in([*self.args, *self.kwargs.values()]))


class Program(Frozen):
    input: str
    weights: tuple[str, ...]
    steps: tuple[OperatorCall, ...]

    @property
    def output(self) -> str:
        return self.steps[-1].name if self.steps else self.input

    def part(self, start: int, end: int | None = None) -> Self:
        """A run of steps. `start` must be 0 or one of `bottlenecks`."""
        steps = self.steps[start:end]
        read = set().union(*(step.reads for step in steps))
        return type(self)(
            input=self.steps[start - 1].name if start else self.input,
            weights=tuple(name for name in self.weights if name in read),
            steps=steps,
        )

    def bottlenecks(self) -> list[int]:
        """The numbers of steps after which all the rest depends on the last result alone."""
        found, needed = [], set[str]()
        for index in range(len(self.steps) - 1, 0, -1):
            step = self.steps[index]
            needed = (needed | step.reads) - {step.name, BATCH, *self.weights}
            if needed == {self.steps[index - 1].name}:
                found.append(index)
        return found[::-1]

    @model_validator(mode="after")
    def _values_are_defined(self) -> Self:
        known = {self.input, BATCH, *self.weights}
        for step in self.steps:
            if missing := step.reads - known:
                raise ValueError(f"step {step.name} reads {min(missing)}, which nothing defines")
            known.add(step.name)
        return self


class CapturedArchitecture(Frozen):
    family: Literal["captured"] = "captured"
    stages: tuple[Program, ...]
    heads: tuple[Program, ...]

    @property
    def exits(self) -> int:
        return len(self.heads)

    @model_validator(mode="after")
    def _a_head_per_stage(self) -> Self:
        if len(self.stages) != len(self.heads):
            raise ValueError("there must be one head per stage")
        return self


def _names_in(argument: JsonValue) -> Iterator[str]:
    if isinstance(argument, list):
        for item in argument:
            yield from _names_in(item)
    elif isinstance(argument, dict) and "value" in argument:
        yield str(argument["value"])
