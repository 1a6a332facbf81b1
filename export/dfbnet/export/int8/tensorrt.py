"""Convolutions and matrix products in integers, for TensorRT.

TensorRT wants symmetric ranges, and Q/DQ nodes only on those operators' inputs, as it fuses what
follows. All else stays in fp16, including attention, for which it has fused kernels.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.cores import usable_cores
from dfbnet.export.int8.editing import GraphEditor, weighted_nodes

# The first opset whose Q/DQ nodes take fp16. It changes the meaning of no operator of opset 18.
_OPSET = 19
_LEVELS = 127
_SMALLEST = float(np.finfo(np.float16).tiny)
# How much of a channel's range moves into the weights (SmoothQuant: Xiao et al., 2023).
_SMOOTHING = 0.5


def quantise_for_tensorrt(
    model: onnx.ModelProto, trunk: Sequence[str], inputs: Iterable[NDArray[Any]]
) -> None:
    """`inputs` set the ranges. The nodes named in `trunk` stay as they are."""
    readers = defaultdict[tuple[str, str], list[onnx.NodeProto]](list)
    for node in weighted_nodes(model.graph, ("Conv", "MatMul"), trunk):
        readers[node.op_type, node.input[0]].append(node)
    if not readers:
        return
    peaks = _peaks(model, list(readers), inputs)
    editor = GraphEditor(model.graph)
    # Query, key and value read the same tokens, which are rounded once.
    for ((operator, tensor), nodes), peak in zip(readers.items(), peaks, strict=True):
        weights = [editor.weights(node.input[1]) for node in nodes]
        dtype, axis = weights[0].dtype, int(operator == "MatMul")
        editor.insert_before(nodes[0])
        if operator == "MatMul":
            # A few channels of a transformer are a hundred times the size of the others.
            factors = _smoothing(peak, weights).astype(dtype)
            tensor = editor.add("Mul", tensor, editor.constant(factors, dtype))
            peak = peak * factors
            weights = [item / factors[:, None].astype(np.float32) for item in weights]
        scale = editor.constant(_step(peak.max(), dtype), dtype), editor.constant(0, np.int8)
        rounded = editor.add(
            "DequantizeLinear", editor.add("QuantizeLinear", tensor, *scale), *scale
        )
        for node, item in zip(nodes, weights, strict=True):
            node.input[:2] = rounded, _rounded_weights(editor, item, axis, dtype)
    editor.finish()
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx"):
            opset.version = max(opset.version, _OPSET)


def _peaks(
    model: onnx.ModelProto, tensors: Sequence[tuple[str, str]], inputs: Iterable[NDArray[Any]]
) -> list[NDArray[np.float32]]:
    """The largest magnitude of each tensor: per channel before a MatMul, else overall."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    editor, names = GraphEditor(probe.graph), []
    for operator, tensor in tensors:
        sizes = editor.add("Abs", editor.add("Cast", tensor, to=onnx.TensorProto.FLOAT))
        rows = editor.add("Flatten", sizes, axis=-1 if operator == "MatMul" else 1)
        axes = editor.constant([0] if operator == "MatMul" else [0, 1], np.int64)
        names.append(editor.add("ReduceMax", rows, axes, keepdims=0))
        probe.graph.output.append(
            helper.make_tensor_value_info(names[-1], onnx.TensorProto.FLOAT, None)
        )
    editor.finish()
    session = cpu_session(probe.SerializeToString(), usable_cores())
    del probe, editor
    batches = [session.run(names, {model.graph.input[0].name: item}) for item in inputs]
    return [np.max(found, axis=0) for found in zip(*batches, strict=True)]


def _smoothing(peaks: NDArray[np.float32], weights: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
    """What to multiply each channel by. Its row of the weights is divided by the same."""
    rows = np.max([np.abs(item).max(axis=1) for item in weights], axis=0).astype(np.float32)
    factors = rows.clip(1e-5) ** (1 - _SMOOTHING) / peaks.clip(1e-5) ** _SMOOTHING
    # At most 1, so that nothing overflows that did not before.
    bounded: NDArray[np.float32] = (factors / np.median(factors)).clip(1e-3, 1)
    return bounded


def _rounded_weights(editor: GraphEditor, weights: NDArray[Any], axis: int, dtype: Any) -> str:
    """With a range for each output channel, which lies along `axis`."""
    others = tuple(index for index in range(weights.ndim) if index != axis)
    steps = _step(np.abs(weights).max(axis=others, keepdims=True), dtype)
    integers = (weights / steps.astype(np.float32)).round().clip(-_LEVELS, _LEVELS)
    return editor.add(
        "DequantizeLinear",
        editor.constant(integers, np.int8),
        editor.constant(steps.ravel(), dtype),
        editor.constant(np.zeros(steps.size), np.int8),
        axis=axis,
    )


def _step(peak: Any, dtype: Any) -> NDArray[Any]:
    return np.asarray(np.maximum(np.float32(peak) / _LEVELS, _SMALLEST), dtype)
