"""Makes an ONNX graph take any batch size, and give each image the scores that it gets alone."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnxscript.optimizer
from numpy.typing import NDArray
from onnx import TensorProto, helper, shape_inference
from onnx.external_data_helper import uses_external_data

from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.models.loaders.onnx_input import IMAGES
from dfbnet.models.loaders.onnx_nodes import NodeWriter
from dfbnet.models.loaders.onnx_output import SCORES
from dfbnet.models.tracing.onnx_graph import OnnxGraph, all_nodes

log = logging.getLogger(__name__)

# As a share of an output's largest score. Batching changes an fp16 graph's rounding by less.
_SAME_SCORES = 1e-2
_COST = (
    "so it runs on one image at a time. That costs little on a CPU, but a GPU loses all the "
    "benefit of batching"
)


def for_any_batch(
    name: str,
    graph: OnnxGraph,
    batch: int | None,
    images: NDArray[np.float32],
    alone: NDArray[np.float32],
    sizes: NDArray[np.float32],
) -> tuple[OnnxGraph, tuple[str, ...]]:
    """The graph, and a note of any cost. `alone` has its scores for each of `images` alone.

    A difference in a column of those counts as a share of its entry in `sizes`.
    """
    rows = batch or 1
    ways: list[tuple[Callable[[onnx.ModelProto], onnx.ModelProto], str]] = []
    if any("DynamicQuantize" in node.op_type for node in all_nodes(graph.model.graph)):
        # Its effect may be too slight for these few images to show.
        reason = "dynamic quantisation takes its ranges from the whole batch"
    else:
        reason = "its batch size is written into it, or its images affect one another"
        ways += [] if batch else [(lambda model: model, "")]
        ways.append((partial(_with_dynamic_batch, fixed=(rows, *images.shape[1:])), ""))
    cost = f"{reason}, {_COST}"
    if rows > 1:
        cost += (
            f". Each image fills all {rows} rows, so export it with a batch size of 1, or dynamic"
        )
    ways.append((partial(_an_image_at_a_time, rows=rows), cost))

    for rewrite, note in ways:
        try:
            tried = OnnxGraph(rewrite(graph.copy().model), graph.weights)
            (scores,) = tried.session().run(None, {IMAGES: images})
            np.testing.assert_allclose(scores / sizes, alone / sizes, 0, _SAME_SCORES)
        except Exception as error:  # ONNX Runtime has a type for each status.
            log.debug("%s does not run on a batch: %s", name, failure := first_line(error))
        else:
            return tried, (note,) if note else ()
    raise DfbnetError(f"{name} does not give an image the same scores each time: {failure}")


def _with_dynamic_batch(model: onnx.ModelProto, fixed: tuple[int, ...]) -> onnx.ModelProto:
    """An exporter writes a fixed batch size into reshapes, and into a ViT's class token.

    This takes the batch to be the first axis of each, so the caller must check the result.
    """
    _declare(model.graph.input[0], fixed)
    model = _folded(model)
    graph, shapes = model.graph, _shapes(model)
    writer, from_images = NodeWriter(graph, "dfbnet_batch"), {IMAGES}

    def for_each_image(name: str) -> str:
        first = writer.add("Gather", name, writer.constant([0]))
        shape = writer.add("Shape", IMAGES, end=1), writer.constant(shapes[name][1:])
        return writer.add("Expand", first, writer.add("Concat", *shape, axis=0))

    for node in graph.node:
        if from_images.intersection(node.input):
            if node.op_type == "Reshape" and node.output[0] in shapes:
                node.input[1] = writer.constant([-1, *shapes[node.output[0]][1:]])
            if node.op_type == "Concat":
                node.input[:] = [
                    name if name in from_images or name not in shapes else for_each_image(name)
                    for name in node.input
                ]
            from_images.update(node.output)
        writer.nodes.append(node)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(writer.nodes)
    _declare(graph.input[0], None)
    _declare(graph.output[0], None)
    return model


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    # The optimiser would look for these on the disk, so it is told that they are inputs.
    graph = model.graph
    external = [item for item in graph.initializer if uses_external_data(item)]
    for item in external:
        graph.input.append(helper.make_tensor_value_info(item.name, item.data_type, item.dims))
        graph.initializer.remove(item)
    # The older exporter hides the class token's shape behind this, which is not folded by default.
    onnxscript.optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        should_fold=lambda node: node.op_type == "ConstantOfShape" or None,
    )
    model = onnxscript.optimizer.optimize(model)
    del model.graph.input[1:]
    model.graph.initializer.extend(external)
    return model


def _an_image_at_a_time(model: onnx.ModelProto, rows: int) -> onnx.ModelProto:
    """Wraps the model in a loop over the batch, in which each image fills all `rows`."""
    graph, tensor = model.graph, helper.make_tensor_value_info
    index, copies, scores = "dfbnet_index", "dfbnet_copies", "dfbnet_their_scores"
    inside = {IMAGES: copies, SCORES: scores}
    for node in all_nodes(graph):
        for names in (node.input, node.output):
            names[:] = [inside.get(name, name) for name in names]
    body = NodeWriter(graph, "dfbnet_body")
    body.add(
        "Expand", body.add("Gather", IMAGES, index), body.constant([rows, 1, 1, 1]), output=copies
    )
    body.nodes += graph.node
    goes_on, row = (
        body.add("Identity", body.constant(True)),
        body.add("Gather", scores, body.constant(0)),
    )
    one_image = helper.make_graph(
        body.nodes,
        "one_image",
        [tensor(index, TensorProto.INT64, []), tensor("dfbnet_went_on", TensorProto.BOOL, [])],
        [tensor(goes_on, TensorProto.BOOL, []), tensor(row, TensorProto.FLOAT, [None])],
        # ONNX Runtime fuses nodes only with weights of their own graph.
        [item for item in graph.initializer if not uses_external_data(item)],
    )
    external = list(filter(uses_external_data, graph.initializer))
    del graph.node[:], graph.initializer[:]
    graph.initializer.extend(external)
    # `Scan` would be shorter, but TensorRT refuses it here.
    loop = NodeWriter(graph, "dfbnet_loop")
    count = loop.add("Gather", loop.add("Shape", IMAGES), loop.constant(0))
    loop.add("Loop", count, "", body=one_image, output=SCORES)
    graph.node.extend(loop.nodes)
    return model


def _declare(tensor: onnx.ValueInfoProto, shape: tuple[int, ...] | None) -> None:
    for axis, dimension in enumerate(tensor.type.tensor_type.shape.dim):
        dimension.Clear()
        if shape:
            dimension.dim_value = shape[axis]


def _shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    """The tensors' shapes, where every dimension is known."""
    graph = shape_inference.infer_shapes(model, data_prop=True).graph
    found = {item.name: list(item.dims) for item in graph.initializer}
    for item in (*graph.input, *graph.value_info, *graph.output):
        shape = [dimension.dim_value for dimension in item.type.tensor_type.shape.dim]
        if shape and all(shape):
            found[item.name] = shape
    return found
