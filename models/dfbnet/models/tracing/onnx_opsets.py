"""Converts a graph to a later opset, even if it has operators that only ONNX Runtime knows."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from dfbnet.models.tracing.onnx_graph import all_nodes

# The opset of every graph that dfbnet writes, unless the user's is later.
OPSET = 18
_STANDARD = ("", "ai.onnx")
_PASSED_OVER = "dfbnet.passed_over"


def opset_of(model: onnx.ModelProto) -> int:
    return max(int(item.version) for item in model.opset_import if item.domain in _STANDARD)


def private_operators(model: onnx.ModelProto) -> list[str]:
    """The operators outside the standard, which only ONNX Runtime can be counted on to have."""
    opset = opset_of(model)
    return sorted({node.op_type for node in all_nodes(model.graph) if _is_private(node, opset)})


def at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Takes ownership of `model`. A model of a later opset stays as it is."""
    if (own := opset_of(model)) >= opset:
        return model
    _spell_out_image_scalers(model.graph)
    # The converter leaves other domains alone, but stops at what it does not know in its own.
    for node in all_nodes(model.graph):
        if node.domain in _STANDARD and _is_private(node, own):
            node.domain = _PASSED_OVER
    model.opset_import.append(helper.make_opsetid(_PASSED_OVER, 1))
    model = version_converter.convert_version(model, opset)
    for node in all_nodes(model.graph):
        if node.domain == _PASSED_OVER:
            node.domain = ""
    others = [i for i in model.opset_import if i.domain not in (*_STANDARD, _PASSED_OVER)]
    del model.opset_import[:]
    model.opset_import.extend([helper.make_opsetid("", opset), *others])
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import[:1]))
    return model


def _is_private(node: onnx.NodeProto, opset: int) -> bool:
    return node.domain not in _STANDARD or not onnx.defs.has(node.op_type, opset)


def _spell_out_image_scalers(graph: onnx.GraphProto) -> None:
    """Models from Core ML and Custom Vision begin with this operator, which ended with opset 9."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "ImageScaler":
            continue
        given = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        (source,), (result,) = node.input, node.output
        for name, usual in (("scale", 1), ("bias", 0)):
            values = np.array(given.get(name, usual), np.float32).reshape(-1, 1, 1)
            graph.initializer.append(numpy_helper.from_array(values, f"{result}/{name}"))
        node.CopyFrom(helper.make_node("Mul", [source, f"{result}/scale"], [f"{result}/scaled"]))
        add = helper.make_node("Add", [f"{result}/scaled", f"{result}/bias"], [result])
        graph.node.insert(index + 1, add)
