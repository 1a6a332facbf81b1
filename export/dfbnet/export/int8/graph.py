"""Quantises one graph to INT8: from fp32 for a CPU, or from fp16 for TensorRT."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx.external_data_helper import uses_external_data
from onnxruntime.quantization import QuantType, quantize_static

from dfbnet.engines.errors import DfbnetError, writing
from dfbnet.export.int8.editing import weighted_nodes
from dfbnet.export.int8.products import quantise_products
from dfbnet.export.int8.tensorrt import quantise_for_tensorrt
from dfbnet.export.int8.trunk import insulate_trunk
from dfbnet.models.tracing.onnx_graph import all_nodes, is_quantised

# A convolutional network has fewer MatMuls than this, all in its head.
_PRODUCTS_OF_A_TRANSFORMER = 5


def quantise_graph(
    path: Path, inputs: Callable[[], Iterable[NDArray[Any]]], features: str | None, on_cpu: bool
) -> bytes:
    """`inputs` set the ranges. Nodes that the output `features` depends on stay in float."""
    model = onnx.load(path, load_external_data=False)
    if any(map(uses_external_data, model.graph.initializer)):
        raise DfbnetError("int8 is for graphs of under 2 GB")
    trunk = insulate_trunk(model.graph, features) if features else []
    if any(is_quantised(node) and node.name not in trunk for node in all_nodes(model.graph)):
        raise DfbnetError("the model is quantised already, and cannot be made int8 again")
    if not on_cpu:
        quantise_for_tensorrt(model, trunk, inputs())
        return bytes(model.SerializeToString())
    products = weighted_nodes(model.graph, ["MatMul"], trunk)
    if len(products) >= _PRODUCTS_OF_A_TRANSFORMER:
        quantise_products(model.graph, products)
        return bytes(model.SerializeToString())

    options = _for_a_cpu(model.graph, trunk)
    name = model.graph.input[0].name
    batches = ({name: item} for item in inputs())
    reader: Any = SimpleNamespace(get_next=lambda: next(batches, None))
    with tempfile.TemporaryDirectory() as scratch, writing(tempfile.gettempdir()):
        original, quantised = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
        onnx.save(model, original)
        del model, products
        # The quantiser logs advice to the root logger, and adds a handler if that has none.
        logging.root.addHandler(silence := logging.NullHandler())
        try:
            quantize_static(original, quantised, reader, per_channel=True, **options)
        finally:
            logging.root.removeHandler(silence)
        return quantised.read_bytes()


def _for_a_cpu(graph: onnx.GraphProto, trunk: list[str]) -> dict[str, Any]:
    """ONNX Runtime runs an operator in integers only if its output is quantised too."""
    weights = {item.name for item in graph.initializer}
    biases = [n.name for n in graph.node if n.op_type == "Add" and weights.intersection(n.input)]
    # Pooled layers differ widely in magnitude, and one range would round the smaller ones away.
    means = {node.output[0] for node in graph.node if node.op_type == "ReduceMean"}
    joins = [n.name for n in graph.node if n.op_type == "Concat" and means.intersection(n.input)]
    return {
        "op_types_to_quantize": ["Conv", "Add", "Relu", "MaxPool", "AveragePool", "Concat"],
        "nodes_to_exclude": trunk + biases + joins,
        "activation_type": QuantType.QUInt8,
        # Weights use 7 bits, since the sums overflow on a CPU without VNNI.
        "reduce_range": True,
    }
