"""Reads an ONNX classifier's embedding: the input of its last matrix product."""

import logging

from onnx import TensorProto, helper
from torch import Tensor

from dfbnet.engines.errors import first_line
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
    scores = graph.output[0].name
    graph.node.extend(
        [
            helper.make_node("Flatten", products[-1].input[:1], ["dfbnet_last_features"]),
            helper.make_node(
                "Cast", ["dfbnet_last_features"], ["dfbnet_embedding"], to=TensorProto.FLOAT
            ),
            helper.make_node("Concat", [scores, "dfbnet_embedding"], ["dfbnet_both"], axis=1),
        ]
    )
    graph.output[0].name = "dfbnet_both"
    try:
        _, width = tapped.session().run(None, {graph.input[0].name: example.numpy()})[0].shape
    except Exception as error:  # ONNX Runtime has a type for each status.
        log.debug("The last product has no row for each image: %s", first_line(error))
        return None
    if width - network.width > WIDEST_EMBEDDING:
        return None
    return OnnxNetwork(tapped, width, network.multiply_adds_per_pixel)
