"""Adding nodes and constants to an ONNX graph, and dropping the weights that they replace."""

from collections import defaultdict
from collections.abc import Collection
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper, numpy_helper


def weighted_nodes(
    graph: onnx.GraphProto, operators: Collection[str], except_for: Collection[str]
) -> list[onnx.NodeProto]:
    """Those whose second input is stored: a convolution's filters, or a product's matrix."""
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16)
    ranks = {item.name: len(item.dims) for item in graph.initializer if item.data_type in floats}
    return [
        node
        for node in graph.node
        if node.op_type in operators and node.name not in except_for and node.input[1] in ranks
        if node.op_type != "MatMul" or ranks[node.input[1]] == 2
    ]


class GraphEditor:
    """New nodes go to the end of the graph, until `insert_before` names another place."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._stored = {item.name: item for item in graph.initializer}
        # By the first output of the node that they go before.
        self._new = defaultdict[str | None, list[onnx.NodeProto]](list)
        self._place: str | None = None
        self._numbers = count()

    def weights(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._stored[name])

    def insert_before(self, node: onnx.NodeProto) -> None:
        self._place = node.output[0]

    def constant(self, value: Any, dtype: DTypeLike) -> str:
        name = f"int8_constant_{next(self._numbers)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"int8_{operator}_{next(self._numbers)}"
        self._new[self._place].append(
            helper.make_node(operator, inputs, [name], name, **attributes)
        )
        return name

    def finish(self) -> None:
        graph = self._graph
        nodes = [item for node in graph.node for item in (*self._new[node.output[0]], node)]
        del graph.node[:]
        graph.node.extend([*nodes, *self._new[None]])
        read = {name for node in graph.node for name in node.input}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in read:
                del graph.initializer[index]
