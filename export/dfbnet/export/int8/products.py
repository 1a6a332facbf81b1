"""A transformer's matrix products in integers, for a CPU.

A few tokens are a hundred times as large as the rest, which one shared range would round to zero.
So each token gets its own range at run time. ONNX Runtime's dynamic quantiser takes one range for
the whole batch, which would also make an answer depend on the other images in it.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto

from dfbnet.export.int8.editing import GraphEditor

_TOKEN_LEVELS = 127
# Weights use 7 bits, since the sums overflow on a CPU without VNNI.
_WEIGHT_LEVELS = 63


def quantise_products(graph: onnx.GraphProto, products: Sequence[onnx.NodeProto]) -> None:
    editor = GraphEditor(graph)
    add, constant = editor.add, editor.constant
    last_axis, one = constant([-1], np.int64), constant(1, np.float32)
    levels, tiny = constant(_TOKEN_LEVELS, np.float32), constant(1e-12, np.float32)
    middle = constant(128, np.uint8)
    # Query, key and value read the same tokens.
    rounded: dict[str, tuple[str, str]] = {}
    for node in products:
        editor.insert_before(node)
        tokens, matrix = node.input[0], editor.weights(node.input[1])
        if tokens not in rounded:
            lowest = add("Neg", add("ReduceMin", tokens, last_axis))
            largest = add("Max", add("ReduceMax", tokens, last_axis), lowest, tiny)
            scaled = add("Mul", tokens, add("Div", levels, largest))
            rounded[tokens] = add("QuantizeLinear", scaled, one, middle), largest
        integers, largest = rounded[tokens]
        step = np.maximum(np.abs(matrix).max(axis=0), 1e-12) / _WEIGHT_LEVELS
        sums = add("MatMulInteger", integers, constant((matrix / step).round(), np.int8), middle)
        sums = add("Cast", sums, to=TensorProto.FLOAT)
        node.op_type = "Mul"
        node.input[:] = add("Mul", sums, constant(step / _TOKEN_LEVELS, np.float32)), largest
    editor.finish()
