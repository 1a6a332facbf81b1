"""Traces any `nn.Module` with one input and one output into a `Program`."""

import math
from typing import Any

import torch
from pydantic import JsonValue
from torch import Tensor, fx, nn

from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.models.folding import fold_in_graph
from dfbnet.models.tracing.attention_masks import without_idle_masks
from dfbnet.models.tracing.interpreter import Interpreter
from dfbnet.models.tracing.mixed_precision import keep_upcasts
from dfbnet.models.tracing.onnx_operator import copy_network, is_stored_graph
from dfbnet.models.tracing.program import BATCH, OperatorCall, Program
from dfbnet.models.tracing.tracer_warnings import silenced_tracers

# A view holds only for the memory layout that was traced, and the back ends use another.
_ANY_LAYOUT = dict.fromkeys(
    ("aten.view.default", "aten._unsafe_view.default"), "aten.reshape.default"
)


@torch.no_grad()
def capture(module: nn.Module, example: Tensor, name: str) -> Interpreter:
    """A frozen copy, on the CPU. `example` has at least two rows; `name` is for messages."""
    module = copy_network(module).cpu().float().eval()
    try:
        # A clone, since a module may begin with an in-place activation.
        expected = module(example.clone())
        if not isinstance(expected, Tensor):
            raise TypeError(f"it returns a {type(expected).__name__}, not one tensor")
        with silenced_tracers():
            exported = torch.export.export(
                _OnCopy(module), (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
            )
            keep_upcasts(exported.graph_module)
            captured = _translate(exported.run_decompositions({}))
        captured = without_idle_masks(captured, example)
        result = captured(example[:1])
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        raise DfbnetError(f"{name} cannot be traced: {first_line(error)}") from error
    if not (result - expected[:1]).abs().max() <= 1e-3 * max(1.0, float(expected.abs().max())):
        raise DfbnetError(
            f"{name} gives another result once traced; it must be finite, deterministic, and the "
            "same for an image whatever else is in the batch"
        )
    return captured


class _OnCopy(nn.Module):
    """A branch and the next stage read the same features, so neither may write to them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, source: Tensor) -> Tensor:
        output: Tensor = self.module(source.clone())
        return output


def _translate(exported: torch.export.ExportedProgram) -> Interpreter:
    graph, signature = exported.graph, exported.graph_signature
    stored: dict[Any, Any] = {**exported.state_dict, **exported.constants}
    weights = {
        spec.arg.name: _own(stored[spec.target].detach())
        for spec in signature.input_specs
        if spec.target
    }
    nodes = {node.name: node for node in graph.nodes}
    source, output = nodes[signature.user_inputs[0]], nodes[signature.user_outputs[0]]
    fold_in_graph(graph, weights)

    needed, steps = {output}, []
    for node in reversed(graph.nodes):
        if node in needed and node.op == "call_function" and not _is_batch(node, source):
            needed.update(_unwrapped(item) for item in node.all_input_nodes)
            if _unwrapped(node) is node:
                steps.append(_step(node, source))
    program = Program(input=source.name, weights=tuple(weights), steps=tuple(reversed(steps)))
    return Interpreter(program.part(0), weights)


def _own(weight: Tensor) -> Tensor:
    return weight if is_stored_graph(weight) else weight.clone()


def _step(node: fx.Node, source: fx.Node) -> OperatorCall:
    target: Any = node.target
    name = str(target) if hasattr(target, "_schema") else target.__name__
    args = [_encode(item, source) for item in node.args]
    name = _ANY_LAYOUT.get(name, name)
    return OperatorCall(
        name=node.name,
        operator=name,
        args=args,
        kwargs={key: _encode(item, source) for key, item in node.kwargs.items()},
    )


def _encode(argument: Any, source: fx.Node) -> JsonValue:
    match argument:
        case fx.Node():
            return {"value": BATCH if _is_batch(argument, source) else _unwrapped(argument).name}
        case list() | tuple():
            return [_encode(item, source) for item in argument]
        case torch.device():
            return {"torch": "device"}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(argument).removeprefix("torch.")}
        case float() if not math.isfinite(argument):
            return {"float": str(argument)}
    return argument  # type: ignore[no-any-return]


def _is_batch(node: fx.Node, source: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.SymInt) and str(value) == str(source.meta["val"].shape[0])


def _unwrapped(node: fx.Node) -> fx.Node:
    """Nothing writes in place any more, so copies, which is what dropout has become, can go."""
    while node.target is torch.ops.aten.clone.default:
        node = node.all_input_nodes[0]
    return node
