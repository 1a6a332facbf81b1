"""Reads an ONNX model's embedding: the last input of a matrix product that all its heads read."""

import logging

from onnx import GraphProto, TensorProto
from torch import Tensor

from dfbnet.engines.errors import first_line
from dfbnet.models.loaders.onnx_nodes import NodeWriter, reads
from dfbnet.models.tracing.onnx_operator import OnnxCall, OnnxNetwork

log = logging.getLogger(__name__)

# Anything wider is no embedding, but a feature map.
WIDEST_EMBEDDING = 4096


def with_embedding(network: OnnxCall, example: Tensor) -> OnnxNetwork | None:
    """A network that gives each image's scores, and then its embedding, in one row."""
    graph = (tapped := network.graph()).model.graph
    weights = {item.name for item in graph.initializer}
    products = [n for n in graph.node if n.op_type in ("Gemm", "MatMul") and n.input[1] in weights]
    shared = _read_by_every_head(graph)
    products = [node for node in products if node.input[0] in shared]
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


def _read_by_every_head(graph: GraphProto) -> set[str]:
    """A model with several raw outputs ends by joining them."""
    last = next(node for node in graph.node if graph.output[0].name in node.output)
    by_head = [{name} for name in (last.input if last.op_type == "Concat" else last.output)]
    for node in reversed(graph.node):
        for needed in by_head:
            if not needed.isdisjoint(node.output):
                needed.update(reads(node))
    return set.intersection(*by_head)
