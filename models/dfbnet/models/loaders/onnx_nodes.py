"""Reading and writing the nodes of an ONNX graph."""

from collections.abc import Iterator
from graphlib import TopologicalSorter
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from dfbnet.models.tracing.onnx_graph import all_nodes

# These change no value of their first input.
REARRANGE = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Dropout")


class NodeWriter:
    """Constants go straight into the graph. The caller puts `nodes` where they belong."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.graph, self._prefix, self._numbers = graph, prefix, count()
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = f"{self._prefix}_{operator}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> str:
        name = f"{self._prefix}_constant_{next(self._numbers)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name


def is_product(node: onnx.NodeProto) -> bool:
    """A convolution or a matrix product, in any of their quantised or fused forms."""
    return any(word in node.op_type for word in ("Conv", "MatMul", "Gemm", "LinearClassifier"))


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and those of the nodes in its bodies."""
    yield from node.input
    for attribute in node.attribute:
        yield from (name for inner in all_nodes(attribute.g) for name in inner.input)


def scalar(graph: onnx.GraphProto, name: str) -> float | None:
    """The tensor's value, if it is a constant with one element."""
    found = [item for item in graph.initializer if item.name == name]
    found += (n.attribute[0].t for n in graph.node if n.op_type == "Constant" and name in n.output)
    if not (found and found[0].data_type and np.prod(found[0].dims) == 1):
        return None
    return float(numpy_helper.to_array(found[0]).item())


def prune(graph: onnx.GraphProto) -> None:
    """Removes everything that no output depends on."""
    needed = {item.name for item in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output):
            del graph.node[index]
        else:
            needed.update(filter(None, reads(node)))
    drop_unread_weights(graph)


def drop_unread_weights(graph: onnx.GraphProto) -> None:
    read = {name for node in graph.node for name in reads(node)}
    for index, item in reversed(list(enumerate(graph.initializer))):
        if item.name not in read:
            del graph.initializer[index]


def sort(graph: onnx.GraphProto) -> None:
    """The standard has each node after those that it reads, but ONNX Runtime takes any order."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    before = [{makers[name] for name in reads(node) if name in makers} for node in graph.node]
    if any(max(own, default=-1) > index for index, own in enumerate(before)):
        order = TopologicalSorter(dict(enumerate(before))).static_order()
        nodes = [graph.node[index] for index in order]
        del graph.node[:]
        graph.node.extend(nodes)
