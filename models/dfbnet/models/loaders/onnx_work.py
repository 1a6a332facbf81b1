"""Counts an ONNX graph's multiply-adds."""

import math

import numpy as np
from numpy.typing import NDArray

from dfbnet.models.loaders.onnx_input import IMAGES
from dfbnet.models.loaders.onnx_nodes import NodeWriter, is_product
from dfbnet.models.tracing.onnx_graph import OnnxGraph


def multiply_adds(graph: OnnxGraph, images: NDArray[np.float32]) -> int:
    """In convolutions and matrix products, as PyTorch counts them.

    The graph is run to learn its shapes, since shape inference stops at non-standard operators.
    """
    inner = (graph := graph.copy()).model.graph
    writer, products = NodeWriter(inner, "dfbnet_work"), list(filter(is_product, inner.node))
    if not products:
        return 0
    for node in products:
        # A convolution's kernel, or the left side of a product.
        factor = {"QLinearConv": 3}.get(node.op_type, int("Conv" in node.op_type))
        for name in (node.output[0], node.input[factor]):
            inner.output.add(name=writer.add("Shape", name))
    inner.node.extend(writer.nodes)
    _, *shapes = graph.session().run(None, {IMAGES: images})
    return sum(
        int(math.prod(result) * (math.prod(factor[1:]) if "Conv" in node.op_type else factor[-1]))
        for node, result, factor in zip(products, shapes[::2], shapes[1::2], strict=True)
    )
