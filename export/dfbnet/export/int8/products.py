"""A transformer's matrix products in integers, for a CPU.

A few of its tokens are a hundred times the size of the others, so one range for all would round
those others away. Each token gets its own, as it runs. ONNX Runtime's dynamic quantiser takes one
for the whole batch, which would also make an answer depend on its batch-mates.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_TOKEN_LEVELS = 127
# Weights keep to 7 bits, since the sums overflow on a CPU without VNNI.
_WEIGHT_LEVELS = 63


def weighted_products(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    matrices = {
        item.name
        for item in graph.initializer
        if len(item.dims) == 2 and item.data_type == TensorProto.FLOAT
    }
    return [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in matrices]


def quantise_products(graph: onnx.GraphProto, products: Sequence[onnx.NodeProto]) -> None:
    weights = {item.name: item for item in graph.initializer}
    chosen, nodes = {node.output[0] for node in products}, list[onnx.NodeProto]()
    # Query, key and value read the same tokens.
    rounded: dict[str, tuple[str, str]] = {}

    def constant(value: Any, dtype: type) -> str:
        name = f"int8_constant_{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"int8_{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    last_axis, one, middle = (
        constant([-1], np.int64),
        constant(1, np.float32),
        constant(128, np.uint8),
    )
    levels, tiny = constant(_TOKEN_LEVELS, np.float32), constant(1e-12, np.float32)
    for node in graph.node:
        if node.output[0] not in chosen:
            nodes.append(node)
            continue
        tokens, matrix = node.input[0], numpy_helper.to_array(weights[node.input[1]])
        if tokens not in rounded:
            lowest = add("Neg", add("ReduceMin", tokens, last_axis))
            largest = add("Max", add("ReduceMax", tokens, last_axis), lowest, tiny)
            scaled = add("Mul", tokens, add("Div", levels, largest))
            rounded[tokens] = add("QuantizeLinear", scaled, one, middle), largest
        integers, largest = rounded[tokens]
        step = np.maximum(np.abs(matrix).max(axis=0), 1e-12) / _WEIGHT_LEVELS
        sums = add("MatMulInteger", integers, constant((matrix / step).round(), np.int8), middle)
        sums = add("Cast", sums, to=TensorProto.FLOAT)
        add("Mul", add("Mul", sums, constant(step / _TOKEN_LEVELS, np.float32)), largest)
        nodes[-1].output[0] = node.output[0]
    del graph.node[:]
    graph.node.extend(nodes)
    read = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:
            del graph.initializer[index]
