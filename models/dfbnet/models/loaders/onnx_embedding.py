"""Reads an ONNX classifier's embedding: the input of its last matrix product."""

import logging

from onnx import TensorProto
from torch import Tensor

from dfbnet.engines.errors import first_line
from dfbnet.models.loaders.onnx_nodes import NodeWriter
from dfbnet.models.tracing.onnx_operator import OnnxCall, OnnxNetwork

log = logging.getLogger(__name__)

# Anything wider is no embedding, but a feature map.
WIDEST_EMBEDDING = 4096


def with_embedding(network: OnnxCall, example: Tensor) -> OnnxNetwork | None:
    """A network that gives each image's scores, and then its embedding, in one row."""
    graph = (tapped := network.graph()).model.graph
    weights = {item.name for item in graph.initializer}
    products = [n for n in graph.node if n.op_type in ("Gemm", "MatMul") and n.input[1] in weights]
    # Another output would keep ONNX Runtime from fusing quantised nodes, and so change the scores.
    if not products or tapped.is_quantised:
        return None
    writer = NodeWriter(graph, "dfbnet_embedding")
    features = writer.add("Flatten", products[-1].input[0])
    embedding = writer.add("Cast", features, to=TensorProto.FLOAT)
    graph.output[0].name = writer.add("Concat", graph.output[0].name, embedding, axis=1)
    graph.node.extend(writer.nodes)
    try:
        _, width = tapped.session().run(None, {graph.input[0].name: example.numpy()})[0].shape
    except Exception as error:  # ONNX Runtime has a type for each status.
        log.debug("The last product has no row for each image: %s", first_line(error))
        return None
    if width - network.width > WIDEST_EMBEDDING:
        return None
    return OnnxNetwork(tapped, width, network.multiply_adds_per_pixel)
