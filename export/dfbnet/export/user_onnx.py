"""Puts a user's own ONNX nodes where an exported graph has a placeholder for them."""

from collections.abc import Iterator

import onnx
import onnx_ir
from onnx import compose, helper, version_converter
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from dfbnet.models.tracing import onnx_operator
from dfbnet.models.tracing.interpreter import Interpreter


def imported_opsets(network: nn.Module) -> Iterator[int]:
    for module in network.modules():
        for step in module.program.steps if isinstance(module, Interpreter) else ():
            match step.operator, step.args:
                case onnx_operator.NAME, [_, _, _, int(opset), *_]:
                    yield opset


def splice_imported(model: onnx.ModelProto, opset: int) -> None:
    graph = model.graph
    placeholders = [node for node in graph.node if node.op_type == onnx_operator.PLACEHOLDER]
    if not placeholders:
        return
    stored = {item.name: item for item in graph.initializer}
    nodes, contents = [], {node.input[1] for node in placeholders}
    for node in graph.node:
        if node.op_type != onnx_operator.PLACEHOLDER:
            nodes.append(node)
            continue
        is_half = bool(helper.get_node_attr_value(node, "is_half"))
        inner = _converted(stored[node.input[1]].raw_data, opset, is_half)
        compose.add_prefix_graph(inner, f"{node.name}/", inplace=True)
        nodes += [
            helper.make_node("Identity", node.input[:1], [inner.input[0].name], f"{node.name}_in"),
            *inner.node,
            helper.make_node("Identity", [inner.output[0].name], node.output, f"{node.name}_out"),
        ]
        graph.initializer.extend(inner.initializer)
    del graph.node[:]
    graph.node.extend(nodes)
    for listed in (graph.initializer, graph.value_info):
        for index in reversed(range(len(listed))):
            if listed[index].name in contents:
                del listed[index]
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", opset))


def _converted(content: bytes, opset: int, is_half: bool) -> onnx.GraphProto:
    inner = onnx_operator.parse(content)
    if onnx_operator.opset_of(inner) < opset:
        inner = version_converter.convert_version(inner, opset)
    if is_half:
        # It appends its casts, wherever they belong.
        unsorted = onnx_ir.from_proto(convert_float_to_float16(inner, force_fp16_initializers=True))
        unsorted.graph.sort()
        inner = onnx_ir.to_proto(unsorted)
    for number, node in enumerate(inner.graph.node):
        # A quantiser tells nodes apart by name, and they need not have one.
        node.name = f"{node.op_type}_{number}"
    return inner.graph
