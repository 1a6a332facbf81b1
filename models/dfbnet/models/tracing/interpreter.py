"""Runs a stored `Program`."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from pydantic import JsonValue
from torch import Tensor, nn

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.tracing.mixed_precision import in_one_precision
from dfbnet.models.tracing.program import BATCH, Program

# For picking among an operator's results, and for arithmetic on the batch size.
_PYTHON_OPERATORS = ("getitem", "add", "sub", "mul", "floordiv")


class Interpreter(nn.Module):
    def __init__(self, program: Program, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.program = program
        for name in program.weights:
            self.register_buffer(name, weights[name])
        self._operators = [find_operator(step.operator) for step in program.steps]
        last_reader = {name: step.name for step in program.steps for name in step.reads}
        self._spent = [
            [name for name in step.reads if last_reader[name] == step.name]
            for step in program.steps
        ]

    def part(self, start: int, end: int | None = None) -> Self:
        """Shares its weights with the whole."""
        return type(self)(self.program.part(start, end), self.state_dict())

    def forward(self, source: Tensor) -> Tensor:
        program = self.program
        values: dict[str, Any] = {name: getattr(self, name) for name in program.weights}
        values |= {program.input: source, BATCH: source.shape[0]}
        for step, function, spent in zip(program.steps, self._operators, self._spent, strict=True):
            kwargs = {key: _decode(item, values, source) for key, item in step.kwargs.items()}
            args = _decode(step.args, values, source)
            if source.dtype == torch.float16:
                args, kwargs = in_one_precision(step.operator, args, kwargs)
            values[step.name] = function(*args, **kwargs)
            for name in spent:
                del values[name]
        output: Tensor = values[program.output]
        return output.to(source.dtype)


def find_operator(name: str) -> Callable[..., Any]:
    """Only those that compute. A checkpoint must not be able to read or write a file."""
    if name in _PYTHON_OPERATORS:
        return getattr(operator, name)  # type: ignore[no-any-return]
    packet, _, overload = name.removeprefix("aten.").partition(".")
    found: Any = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if torch.Tag.pt2_compliant_tag in getattr(found, "tags", ()):
        schema = found._schema
        takes_text_only = all(str(item.type) != "Tensor" for item in schema.arguments) and any(
            str(item.type) == "str" for item in schema.arguments
        )
        if not schema.is_mutable and (packet == "einsum" or not takes_text_only):
            return found  # type: ignore[no-any-return]
    raise DfbnetError(f"a checkpoint cannot hold the operator {name}")


def _decode(argument: JsonValue, values: dict[str, Any], source: Tensor) -> Any:
    match argument:
        case list():
            return [_decode(item, values, source) for item in argument]
        case {"value": str(name)}:
            return values[name]
        case {"float": str(text)}:
            return float(text)
        case {"torch": "device"}:
            return source.device
        case {"torch": str(name)}:
            constant = getattr(torch, name, None)
            if not isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
                raise DfbnetError(f"a checkpoint cannot hold the constant torch.{name}")
            return constant
    return argument
