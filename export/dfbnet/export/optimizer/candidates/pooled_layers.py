"""Gives a head the means of a network's inner layers, beside its last.

The last layer keeps what ImageNet's classes needed. Other classes often need colour and texture,
which the inner layers still have, and which cost next to nothing to pool.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfbnet.export.optimizer.candidates.regression import WIDEST
from dfbnet.models.tracing.interpreter import Interpreter
from dfbnet.models.tracing.program import OperatorCall

# As shares of the layers that could be pooled.
_DEPTHS = np.linspace(0.2, 1, 6)
# The operators whose results are worth pooling, by the number of axes; and the axes to pool.
_POOLED = {
    4: (("relu", "hardtanh", "hardswish", "silu", "gelu"), [2, 3]),
    3: (("layer_norm",), [1]),
}


@torch.no_grad()
def with_pooled_layers(network: Interpreter, example: Tensor) -> Interpreter:
    """`network` gives a row of features, and so does the result."""
    program, shapes = network.program, dict[str, torch.Size]()

    def note(name: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.ndim in _POOLED and len(value) == len(example):
            shapes[name] = value.shape

    capacity = WIDEST - network(example, note).shape[1]
    layers = [
        (step.name, axes, shape[-1] if axes == [1] else shape[1])
        for step in program.steps
        if (shape := shapes.get(step.name))
        for operators, axes in [_POOLED[len(shape)]]
        if any(name in step.operator for name in operators) and shape[axes[0]] > 1
    ]
    means = []
    places = {round(depth * (len(layers) - 1)) for depth in _DEPTHS.tolist() if layers}
    for name, axes, width in (layers[place] for place in sorted(places)):
        if width <= capacity:
            capacity -= width
            arguments: Any = [{"value": name}, axes]
            means.append(
                OperatorCall(name=f"{name}_mean", operator="aten.mean.dim", args=arguments)
            )
    if not means:
        return network
    parts: Any = [{"value": name} for name in (program.output, *(step.name for step in means))]
    joined = OperatorCall(name="pooled_layers", operator="aten.cat.default", args=[parts, 1])
    longer = program.model_copy(update={"steps": (*program.steps, *means, joined)})
    return Interpreter(longer, network.state_dict())
