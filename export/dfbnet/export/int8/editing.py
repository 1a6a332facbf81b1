"""Adding nodes and constants to an ONNX graph, and dropping the weights that they replace."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from dfbnet.models.loaders.onnx_nodes import NodeWriter, drop_unread_weights


def weighted_nodes(
    graph: onnx.GraphProto, operators: Collection[str], except_for: Collection[str]
) -> list[onnx.NodeProto]:
    """The nodes whose second input is a weight: a convolution's filters, or a MatMul's matrix."""
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16)
    ranks = {item.name: len(item.dims) for item in graph.initializer if item.data_type in floats}
    return [
        node
        for node in graph.node
        if node.op_type in operators and node.name not in except_for and node.input[1] in ranks
        if node.op_type != "MatMul" or ranks[node.input[1]] == 2
    ]


class GraphEditor(NodeWriter):
    """New nodes go to the end of the graph, until `insert_before` names another place."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        super().__init__(graph, "int8")
        self._stored = {item.name: item for item in graph.initializer}
        # New nodes, by the first output of the node that they precede.
        self._new = defaultdict[str | None, list[onnx.NodeProto]](list)
        self.nodes = self._new[None]

    def weights(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._stored[name])

    def insert_before(self, node: onnx.NodeProto) -> None:
        self.nodes = self._new[node.output[0]]

    def finish(self) -> None:
        graph = self.graph
        nodes = [item for node in graph.node for item in (*self._new[node.output[0]], node)]
        del graph.node[:]
        graph.node.extend([*nodes, *self._new[None]])
        drop_unread_weights(graph)
