"""What takes knowing the shapes inside an ONNX graph: freeing its batch, and counting its work."""

import math

import numpy as np
import onnx
import onnxscript.optimizer
from onnx import helper, numpy_helper, shape_inference

Shapes = dict[str, list[int]]


def free_the_batch(model: onnx.ModelProto, fixed: tuple[int, ...]) -> onnx.ModelProto:
    """An exporter writes a fixed batch size into reshapes, and into a ViT's class token.

    This takes the batch to be the first axis of each, so the caller must check the result.
    """
    _set_input(model, fixed)
    # The older exporter hides the class token's shape behind this, which is not folded by default.
    onnxscript.optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        should_fold=lambda node: node.op_type == "ConstantOfShape" or None,
    )
    model = onnxscript.optimizer.optimize(model)
    graph, shapes = model.graph, _shapes(model)
    from_images, nodes = {graph.input[0].name}, list[onnx.NodeProto]()

    def constant(values: list[int]) -> str:
        name = f"dfbnet_constant_{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def add(operator: str, *inputs: str, **attributes: int) -> str:
        name = f"dfbnet_{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def for_each_image(name: str) -> str:
        rows = add("Gather", add("Shape", graph.input[0].name), constant([0]))
        first = add("Gather", name, constant([0]))
        return add("Expand", first, add("Concat", rows, constant(shapes[name][1:]), axis=0))

    for node in graph.node:
        if from_images.intersection(node.input):
            if node.op_type == "Reshape" and node.output[0] in shapes:
                node.input[1] = constant([-1, *shapes[node.output[0]][1:]])
            if node.op_type == "Concat":
                node.input[:] = [
                    name if name in from_images or name not in shapes else for_each_image(name)
                    for name in node.input
                ]
            from_images.update(node.output)
        nodes.append(node)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    _set_input(model, None)
    for dimension in graph.output[0].type.tensor_type.shape.dim:
        dimension.Clear()
    return model


def multiply_adds(model: onnx.ModelProto, images: tuple[int, ...]) -> int:
    """In convolutions and matrix products, as PyTorch counts them."""
    _set_input(model, images)
    shapes, total = _shapes(model), 0
    _set_input(model, None)
    for node in model.graph.node:
        if node.op_type in ("Conv", "MatMul", "Gemm") and node.output[0] in shapes:
            left, right = (shapes.get(name, [0]) for name in node.input[:2])
            per_output = math.prod(right[1:]) if node.op_type == "Conv" else left[-1]
            total += math.prod(shapes[node.output[0]]) * per_output
    return total


def _set_input(model: onnx.ModelProto, shape: tuple[int, ...] | None) -> None:
    for axis, dimension in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        dimension.Clear()
        if shape:
            dimension.dim_value = shape[axis]


def _shapes(model: onnx.ModelProto) -> Shapes:
    """Those that are known in full."""
    graph = shape_inference.infer_shapes(model, data_prop=True).graph
    found = {item.name: list(item.dims) for item in graph.initializer}
    for item in (*graph.input, *graph.value_info, *graph.output):
        shape = [dimension.dim_value for dimension in item.type.tensor_type.shape.dim]
        if shape and all(shape):
            found[item.name] = shape
    return found
