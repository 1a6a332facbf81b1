"""Tells a segment's trunk from its branch, in the ONNX graph."""

import onnx


def insulate_trunk(graph: onnx.GraphProto, features: str) -> list[str]:
    """Returns the names of the nodes that `features` depends on, and edits the graph.

    A quantiser rounds a tensor for all of its readers. So wherever the branch reads one of the
    trunk's tensors, it gets a copy.
    """
    tensors, trunk = {features}, set()
    for node in reversed(graph.node):
        if tensors.intersection(node.output):
            trunk.add(node.name)
            tensors.update(node.input)
    tensors -= {"", *(weight.name for weight in graph.initializer)}

    nodes, copied = [], set()
    for node in graph.node:
        for place, tensor in enumerate(node.input):
            # Reading a shape rounds nothing, and TensorRT refuses a copy of the uint8 pixels.
            if node.name not in trunk and tensor in tensors and node.op_type != "Shape":
                node.input[place] = copy = f"{tensor}_for_branch"
                if copy not in copied:
                    copied.add(copy)
                    nodes.append(onnx.helper.make_node("Identity", [tensor], [copy], copy))
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    return sorted(trunk)
