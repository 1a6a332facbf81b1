"""Runs a stored `Program`."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from pydantic import JsonValue
from torch import Tensor, nn

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.tracing import onnx_operator
from dfbnet.models.tracing.mixed_precision import in_one_precision
from dfbnet.models.tracing.operators import find_operator
from dfbnet.models.tracing.program import BATCH, Program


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

    def share_weights_with(self, other: "Interpreter") -> None:
        """So that a copy of a model takes no memory of its own, here or in a checkpoint."""
        for name, weight in self.named_buffers():
            alike = (item for item in other.buffers() if item.dtype == weight.dtype)
            setattr(self, name, next((item for item in alike if item.equal(weight)), weight))

    def forward(self, source: Tensor, watch: Callable[[str, Any], None] | None = None) -> Tensor:
        """`watch` sees each step's name and result."""
        program = self.program
        values: dict[str, Any] = {name: getattr(self, name) for name in program.weights}
        values |= {program.input: source, BATCH: source.shape[0]}
        for step, function, spent in zip(program.steps, self._operators, self._spent, strict=True):
            kwargs = {key: _decode(item, values, source) for key, item in step.kwargs.items()}
            args = _decode(step.args, values, source)
            if source.dtype == torch.float16:
                args, kwargs = in_one_precision(step.operator, args, kwargs)
            values[step.name] = function(*args, **kwargs)
            if watch:
                watch(step.name, values[step.name])
            for name in spent:
                del values[name]
        output: Tensor = values[program.output]
        return output.to(source.dtype)


def onnx_calls(network: nn.Module) -> list[onnx_operator.OnnxCall]:
    """Each place where the network runs a user's ONNX graph."""
    return [
        onnx_operator.OnnxCall(*_decode(step.args[1:], dict(part.named_buffers()), Tensor()))
        for part in network.modules()
        if isinstance(part, Interpreter)
        for step in part.program.steps
        if step.operator == onnx_operator.NAME
    ]


def uses_onnx(network: nn.Module) -> bool:
    return bool(onnx_calls(network))


def has_attention(network: nn.Module) -> bool:
    parts = (part for part in network.modules() if isinstance(part, Interpreter))
    return any("attention" in step.operator for part in parts for step in part.program.steps)


def leading_graph(network: Interpreter) -> onnx_operator.OnnxCall | None:
    """The user's ONNX graph, if that is the first step, and the rest needs only its result."""
    program = network.program
    first, *others = program.steps
    if first.operator != onnx_operator.NAME or (others and 1 not in program.bottlenecks()):
        return None
    return onnx_calls(network)[0]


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
