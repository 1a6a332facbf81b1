"""Puts a user's own ONNX nodes where an exported graph has a placeholder for them."""

from collections.abc import Sequence
from dataclasses import replace

import onnx
import onnx_ir
from onnx import TensorProto, compose, helper, shape_inference
from onnxruntime.transformers.float16 import convert_float_to_float16

from dfbnet.models.tracing.onnx_graph import OnnxGraph, all_nodes
from dfbnet.models.tracing.onnx_operator import PLACEHOLDER, OnnxCall
from dfbnet.models.tracing.onnx_opsets import at_opset, private_operators


def splice_imported(model: onnx.ModelProto, calls: Sequence[OnnxCall], opset: int) -> OnnxGraph:
    """Modifies `model` in place."""
    if not calls:
        return OnnxGraph.of(model)
    graph, nodes, opsets = model.graph, [], dict[str, int]()
    by_digest = {item.digest.encode(): item for item in calls}
    for node in graph.node:
        if node.op_type != PLACEHOLDER:
            nodes.append(node)
            continue
        is_half = bool(helper.get_node_attr_value(node, "is_half"))
        called = by_digest[helper.get_node_attr_value(node, "digest")]
        imported = _converted(called.graph(), opset, is_half)
        # A graph has one file of weights. Reusing the user's, where possible, saves two copies.
        if (weights := imported.weights if len(calls) == 1 else None) is None:
            imported.take_in_weights()
        inner = _with_prefix(imported.model.graph, f"{node.name}/")
        own = inner.input[0].type.tensor_type.elem_type
        outside = TensorProto.FLOAT16 if is_half else TensorProto.FLOAT
        nodes += [
            _adapter(f"{node.name}_in", node.input[0], outside, inner.input[0].name, own),
            *inner.node,
            _adapter(f"{node.name}_out", inner.output[0].name, own, node.output[0], outside),
        ]
        graph.initializer.extend(inner.initializer)
        used = {item.domain for item in all_nodes(inner)}
        opsets |= {i.domain: i.version for i in imported.model.opset_import if i.domain in used}
    del graph.node[:], model.opset_import[:]
    graph.node.extend(nodes)
    model.opset_import.extend(helper.make_opsetid(*item) for item in (opsets | {"": opset}).items())
    return OnnxGraph.of(model) if weights is None else OnnxGraph(model, weights)


def _with_prefix(graph: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    # Without `name_map`, weights are renamed only after the loop bodies that read them.
    weights = {item.name: prefix + item.name for item in graph.initializer}
    return compose.add_prefix_graph(graph, prefix, inplace=True, name_map=weights)


def _adapter(name: str, tensor: str, given: int, result: str, wanted: int) -> onnx.NodeProto:
    if given == wanted:
        return helper.make_node("Identity", [tensor], [result], name)
    return helper.make_node("Cast", [tensor], [result], name, to=wanted)


def _converted(graph: OnnxGraph, opset: int, is_half: bool) -> OnnxGraph:
    graph = replace(graph, model=at_opset(graph.model, opset))
    # Scales do not fit in fp16, and a private operator may have no kernel for it.
    if is_half and not (graph.is_quantised or private_operators(graph.model)):
        model = replace(graph, model=shape_inference.infer_shapes(graph.model)).take_in_weights()
        options = {"force_fp16_initializers": True, "disable_shape_infer": True}
        unsorted = onnx_ir.from_proto(convert_float_to_float16(model, **options))
        # The converter appends its casts at the end, wherever they belong.
        unsorted.graph.sort()
        graph = OnnxGraph(onnx_ir.to_proto(unsorted))
    for number, node in enumerate(graph.model.graph.node):
        # A quantiser tells nodes apart by name, and they need not have one.
        node.name = f"{node.op_type}_{number}"
    return graph
