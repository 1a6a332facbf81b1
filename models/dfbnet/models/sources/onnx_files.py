"""ONNX files, as PyTorch, Ultralytics and the Keras converters write them."""

import ast
import math
import re
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import torch
from onnx import TensorProto, helper
from torch import nn

from dfbnet.engines.bundle.onnx_signature import OnnxSignature, OutputKind
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.models.sources.onnx_shapes import free_the_batch, multiply_adds
from dfbnet.models.sources.pretrained import Activation, ModelRequest, Pretrained
from dfbnet.models.sources.recipes import FROM_0_TO_1, FROM_0_TO_255, IMAGENET, RecipeFlags
from dfbnet.models.tracing.onnx_operator import OnnxNetwork, open_session

_SCORES = re.compile("logit|prob|score|softmax|pred", re.IGNORECASE)
_FLOATS: dict[int, Any] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
}
_INPUT_TYPES: dict[int, Any] = _FLOATS | {TensorProto.UINT8: "uint8"}
_KEEP_VALUES = ("Identity", "Reshape", "Flatten", "Squeeze", "Cast")
# By the last operator. Probabilities from any other are known by their sum.
_OUTPUT_KINDS: dict[str, OutputKind] = {
    "Sigmoid": "probabilities",
    "LogSoftmax": "log-probabilities",
}


def load_onnx(request: ModelRequest) -> Pretrained:
    path = Path(request.name)
    try:
        model = onnx.load(path, "protobuf")
    except (onnx.checker.ValidationError, OSError) as error:
        raise DfbnetError(
            f"{path} keeps its weights in another file, which must lie beside it: "
            f"{first_line(error)}"
        ) from error
    except Exception as error:  # protobuf's own.
        raise DfbnetError(f"{path} is damaged, or not ONNX; export it again") from error
    # In a Triton repository, every model is NAME/VERSION/model.onnx.
    parents = path.resolve().parents
    in_repository = path.stem == "model" and parents[0].name.isdecimal()
    return describe_onnx(parents[1].name if in_repository else path.stem, model, request.recipe)


def describe_onnx(name: str, model: onnx.ModelProto, flags: RecipeFlags) -> Pretrained:
    if model.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
        raise DfbnetError(f"{name} has over 2 GB of weights, which is more than a segment can hold")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    metadata = {item.key: item.value for item in model.metadata_props}
    if foreign := [node for node in model.graph.node if node.domain not in ("", "ai.onnx")]:
        raise DfbnetError(
            f"{name} has the operator {foreign[0].domain}.{foreign[0].op_type}, which TensorRT "
            "lacks; use the file as it was before an optimiser for one runtime changed it"
        )
    source = _image_input(name, model.graph)
    output_names = [item.name for item in model.graph.output]
    result = _keep_only_scores(name, model.graph)

    batch, *sides = (item.dim_value or None for item in source.type.tensor_type.shape.dim)
    batch = batch if batch and batch > 0 else None
    sides = [side if side and side > 0 else None for side in sides]
    channels_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
    levels: dict[str, Any] = FROM_0_TO_1 if metadata.get("author") == "Ultralytics" else IMAGENET
    if source.type.tensor_type.elem_type == TensorProto.UINT8:
        levels = FROM_0_TO_255
    shape = (sides[2], sides[0], sides[1]) if channels_last else (sides[0], sides[1], sides[2])
    recipe = flags.over_assumed(name, shape, levels)

    row = (recipe.shape[2], *recipe.cut)
    last = _last_operator(model.graph)
    output_kind = _OUTPUT_KINDS.get(last.op_type, "logits")
    activations: tuple[Activation, ...] = ()
    if last.op_type == "Sigmoid":
        # One probability cannot be told from one logit by its value, so it is made a logit.
        last.op_type, activations = "Identity", ("sigmoid",)
    _give_standard_ends(model.graph, channels_last)
    as_given = _run(name, model, torch.zeros(batch or 1, *row), result.name)
    signature = OnnxSignature(
        input_name=source.name,
        input_dtype=_INPUT_TYPES[source.type.tensor_type.elem_type],
        channels_last=channels_last,
        output_name=result.name,
        output_dtype=as_given.dtype.name,
        output_shape=as_given.shape[1:],
        output_kind=output_kind,
        other_outputs=tuple(item for item in output_names if item != result.name),
        metadata=metadata,
    )
    work = multiply_adds(model, (batch or 1, *row)) / (batch or 1) / math.prod(recipe.cut)
    if batch:
        model = free_the_batch(model, (batch, *row))
    network = OnnxNetwork(model, math.prod(as_given.shape[1:]), work)
    _check_any_batch(name, network, row)
    names = ast.literal_eval(metadata["names"]) if metadata.get("author") == "Ultralytics" else {}
    labels = tuple(names[index] for index in sorted(names))
    return Pretrained(
        name, network, recipe, labels, activations=activations, onnx_signature=signature
    )


def _image_input(name: str, graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    weights = {item.name for item in graph.initializer}
    # Old exporters list the weights among the inputs.
    inputs = [item for item in graph.input if item.name not in weights]
    if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) != 4:
        found = ", ".join(map(helper.printable_value_info, inputs)) or "nothing"
        raise DfbnetError(
            f"{name} must take one batch of images, NCHW or NHWC, but takes {found}; export it so"
        )
    source: onnx.ValueInfoProto = inputs[0]
    if source.type.tensor_type.elem_type not in _INPUT_TYPES:
        found = helper.printable_value_info(source)
        raise DfbnetError(f"{name} must take floats or uint8, but takes {found}; export it so")
    del graph.input[:]
    graph.input.append(source)
    return source


def _keep_only_scores(name: str, graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    outputs = [item for item in graph.output if item.type.tensor_type.elem_type in _FLOATS]
    if len(outputs) > 1:
        outputs = [item for item in outputs if _SCORES.search(item.name)][:1]
    if not outputs:
        found = ", ".join(item.name for item in graph.output)
        raise DfbnetError(
            f"none of the outputs of {name} ({found}) is plainly its scores; export it with one "
            "output, of logits or probabilities"
        )
    del graph.output[:]
    graph.output.extend(outputs)
    result: onnx.ValueInfoProto = outputs[0]
    return result


def _last_operator(graph: onnx.GraphProto) -> onnx.NodeProto:
    """The last that changes any value."""
    makers = {output: node for node in graph.node for output in node.output}
    node = makers.get(graph.output[0].name)
    while node and node.op_type in _KEEP_VALUES:
        node = makers.get(node.input[0])
    return node or onnx.NodeProto()


def _give_standard_ends(graph: onnx.GraphProto, channels_last: bool) -> None:
    """Float32 NCHW of any size in, and a float32 row for each image out."""
    source, result = graph.input[0], graph.output[0].name
    kind = source.type.tensor_type.elem_type
    # TensorRT has no uint8 between layers. The levels are the same in a float.
    kind = TensorProto.FLOAT if kind == TensorProto.UINT8 else kind
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    nodes = [
        helper.make_node("Transpose", ["dfbnet_images"], ["dfbnet_turned"], perm=order),
        helper.make_node("Cast", ["dfbnet_turned"], [source.name], to=kind),
        *graph.node,
        helper.make_node("Flatten", [result], ["dfbnet_rows"]),
        helper.make_node("Cast", ["dfbnet_rows"], ["dfbnet_scores"], to=TensorProto.FLOAT),
    ]
    for listed in (graph.node, graph.input, graph.output, graph.value_info):
        del listed[:]
    graph.node.extend(nodes)
    graph.input.append(
        helper.make_tensor_value_info("dfbnet_images", TensorProto.FLOAT, [None] * 4)
    )
    graph.output.append(
        helper.make_tensor_value_info("dfbnet_scores", TensorProto.FLOAT, [None] * 2)
    )


def _run(name: str, model: onnx.ModelProto, images: torch.Tensor, result: str) -> Any:
    """The file's own output, which the standard ends hide."""
    model.graph.output.add(name=result)
    try:
        session = open_session(model.SerializeToString())
        return session.run([result], {"dfbnet_images": images.numpy()})[0]
    except Exception as error:  # ONNX Runtime has a type for each status.
        raise DfbnetError(
            f"{name} does not run on images of {tuple(images.shape[1:])}; check --size. "
            f"{first_line(error)}"
        ) from error
    finally:
        model.graph.output.pop()


def _check_any_batch(name: str, network: nn.Module, row: tuple[int, ...]) -> None:
    images = torch.randn(3, *row, generator=torch.Generator().manual_seed(0))
    try:
        alone = torch.cat([network(image[None]) for image in images])
        torch.testing.assert_close(network(images), alone, atol=1e-2, rtol=1e-2)
    except Exception as error:
        raise DfbnetError(
            f"{name} has its batch size written into it, in a way that cannot be undone; "
            "export it with a dynamic batch"
        ) from error
