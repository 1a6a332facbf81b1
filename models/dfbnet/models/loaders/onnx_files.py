"""Loads any image model that ONNX Runtime runs, with a standard input and output, at any batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from numpy.typing import NDArray
from scipy.special import expit

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.bundle.onnx_signature import OnnxSignature, OutputKind
from dfbnet.engines.bundle.task_spec import TaskSpec
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.engines.runtime.task import sizes_of
from dfbnet.models.loaders.declared import Declared, declared_by
from dfbnet.models.loaders.onnx_batches import for_any_batch
from dfbnet.models.loaders.onnx_input import IMAGES, ImageInput
from dfbnet.models.loaders.onnx_nodes import prune, sort
from dfbnet.models.loaders.onnx_output import (
    ScoresOutput,
    describe_outputs,
    row_shape,
    standardise_outputs,
)
from dfbnet.models.loaders.onnx_work import multiply_adds
from dfbnet.models.loaders.outputs import choose_output, note_of_choice
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import Activation, ModelRequest, Pretrained
from dfbnet.models.loaders.questions import Question
from dfbnet.models.loaders.raw_outputs import OutputRequest, RawRequest, choose_raw
from dfbnet.models.networks.network import Normalise
from dfbnet.models.synthetic import synthetic_pixels
from dfbnet.models.tracing.onnx_graph import OnnxGraph
from dfbnet.models.tracing.onnx_operator import OnnxNetwork
from dfbnet.models.tracing.onnx_opsets import OPSET, at_opset, private_operators

# By the last operator. Probabilities from any other are known by their sum.
_OUTPUT_KINDS: dict[str, OutputKind] = {
    "Sigmoid": "probabilities",
    "LogSoftmax": "log-probabilities",
}
_ACTIVATIONS: dict[str, Activation] = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
# The first IR version in which weights need not be inputs too.
_IR_VERSION = 4
# As a share of the largest score. Once quantised, the least change is a whole step.
_SAME_SCORES, _SAME_IF_QUANTISED = 1e-2, 0.25


def load_onnx(request: ModelRequest) -> Pretrained:
    path = Path(request.name)
    try:
        graph = OnnxGraph.of(onnx.load(path, "protobuf"))
    except (onnx.checker.ValidationError, OSError) as error:
        raise DfbnetError(
            f"{path} keeps its weights in another file, which must be beside it: "
            f"{first_line(error)}"
        ) from error
    except Exception as error:  # protobuf's own.
        raise DfbnetError(f"{path} is damaged, or not ONNX; export it again") from error
    metadata = {item.key: item.value for item in graph.model.metadata_props}
    declared = declared_by(path, metadata, request.preprocessing)
    return describe_onnx(_name_of(path), graph, request.preprocessing, request.output, declared)


def describe_onnx(
    name: str,
    graph: OnnxGraph,
    options: PreprocessingOptions,
    output: OutputRequest = None,
    declared: Declared | None = None,
) -> Pretrained:
    """Modifies `graph` in place."""
    graph, declared = _tidied(graph), declared or Declared()
    image_input = ImageInput.of(name, graph.model.graph)
    preprocessing, questions = options.over_file(
        name,
        image_input.shape,
        declared.preprocessing,
        image_input.normalisation,
        image_input.channels_last,
    )
    images, rows = _trial_images(preprocessing), image_input.batch or 1
    batches = [np.repeat(image[None], rows, axis=0) for image in images]

    is_raw, inner = isinstance(output, RawRequest), graph.model.graph
    candidates = ScoresOutput.all_as_they_are(inner) if is_raw else ScoresOutput.all_of(inner)
    runs = _run_as_it_is(name, graph, candidates, [*map(image_input.feed, batches)], preprocessing)
    results = [dict(zip(candidates, run, strict=True)) for run in runs]
    raw, tie = None, tuple[Question, ...]()
    if isinstance(output, RawRequest):
        shapes = {item.name: _shape_if_float(value, rows) for item, value in results[0].items()}
        raw = choose_raw(name, shapes, output)
        chosen, notes = [item for item in candidates if item.name in raw.names], raw.notes
    else:
        outputs = describe_outputs(inner, candidates, runs[0], rows)
        taken, tie = choose_output(name, outputs, output)
        chosen, notes = [candidates[taken]], note_of_choice(outputs, taken)
    own = np.stack([np.hstack([i.as_rows(run[i], rows)[0] for i in chosen]) for run in results])
    has_batch_axis = {item: results[0][item].shape[:1] == (rows,) for item in chosen}
    signature = _signature(graph.model, image_input, results[0], has_batch_axis, is_raw)

    # One probability cannot be told from one logit by its value, and small ones lose their digits.
    scores = chosen[0]
    drops_sigmoid = scores.operator == "Sigmoid" and scores.is_untouched and not scores.is_rounded
    try:
        graph = _standardised(graph, image_input, has_batch_axis, drops_sigmoid)
        alone = _run_each(graph, batches)
        share = _SAME_IF_QUANTISED if graph.is_quantised else _SAME_SCORES
        kept = expit(alone) if drops_sigmoid else alone
        np.testing.assert_allclose(kept, own, 0, share * abs(own).max(), err_msg="other scores")
    except Exception as error:  # The converter and ONNX Runtime have their own.
        raise DfbnetError(
            f"{name} cannot be converted to opset {OPSET}; export it at that, or a later one. "
            f"{first_line(error)}"
        ) from error
    work = multiply_adds(graph, batches[0]) / rows / math.prod(preprocessing.cut)
    sizes = sizes_of(alone, TaskSpec(kind="raw", outputs=raw.outputs)) if raw else np.inf
    sizes = np.minimum(sizes, abs(alone).max(initial=1e-30))
    graph, cost = for_any_batch(name, graph, image_input.batch, images, alone, sizes)

    if alone.shape[1] == 1 and scores.operator == "Sigmoid" and not scores.is_a_fraction:
        raise DfbnetError(
            f"{name} gives one number from 0 to {1 / scores.scale:g}, which is a raw score. "
            "Pass --keep-if or --raw or, if it is a probability, export it without that factor"
        )
    activation = _ACTIVATIONS.get(scores.operator)
    activations = ("softmax",) if scores.operator == "LogSoftmax" else declared.activations
    return Pretrained(
        name,
        OnnxNetwork(graph, alone.shape[1], work),
        preprocessing,
        scores.labels or declared.labels,
        activations=("sigmoid",) if drops_sigmoid else activations,
        onnx_signature=signature,
        ends_in=None if drops_sigmoid else activation,
        is_rounded=scores.is_rounded,
        no_labels_reason=declared.no_labels_reason,
        processor=declared.processor,
        notes=(*notes, *cost, *_notes_on_runtimes(graph)),
        questions=(*questions, *tie),
        raw=raw,
    )


def _shape_if_float(value: Any, rows: int) -> tuple[int, ...] | None:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return row_shape(value, rows) if is_float and value.size % rows == 0 else None


def _name_of(path: Path) -> str:
    """Optimum calls every model `model`, and so does Triton, in NAME/VERSION/model.onnx."""
    if path.stem != "model":
        return path.stem
    if (version := path.resolve().parent).name.isdecimal():
        return version.parent.name
    # Not resolved: in the hub's cache, each file is a link to somewhere else.
    if (folder := path.absolute().parent).name == "onnx":
        return folder.parent.resolve().name
    return folder.resolve().name if (folder / "config.json").is_file() else path.stem


def _tidied(graph: OnnxGraph) -> OnnxGraph:
    model = graph.model
    model.ir_version = max(model.ir_version, _IR_VERSION)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    sort(model.graph)
    return replace(graph, model=model)


def _trial_images(preprocessing: Preprocessing) -> NDArray[np.float32]:
    """The images differ in brightness, which exposes any statistic taken over a whole batch."""
    pixels = synthetic_pixels(3, preprocessing) * torch.tensor([1, 0.6, 0.3]).view(-1, 1, 1, 1)
    images: NDArray[np.float32] = Normalise(preprocessing)(pixels.round()).contiguous().numpy()
    return images


def _run_as_it_is(
    name: str,
    graph: OnnxGraph,
    outputs: Sequence[ScoresOutput],
    feeds: Sequence[dict[str, NDArray[Any]]],
    preprocessing: Preprocessing,
) -> list[list[Any]]:
    tensors, inner = [item.tensor for item in outputs], graph.model.graph
    for tensor in sorted({*tensors} - {item.name for item in inner.output}):
        inner.output.add(name=tensor)
    problem = "cannot be opened by ONNX Runtime"
    try:
        session = graph.session()
        problem = f"does not run on images of {preprocessing.cut}; check --size and --channels"
        return [session.run(tensors, feed) for feed in feeds]
    except Exception as error:  # ONNX Runtime has a type for each status.
        raise DfbnetError(f"{name} {problem}. {first_line(error)}") from error
    finally:
        del inner.output[len(outputs) :]


def _standardised(
    graph: OnnxGraph,
    image_input: ImageInput,
    has_batch_axis: Mapping[ScoresOutput, bool],
    drops_sigmoid: bool,
) -> OnnxGraph:
    """Float32 NCHW of any size in, and a float32 row for each image out."""
    inner = graph.model.graph
    if drops_sigmoid:
        (scores,) = has_batch_axis
        next(node for node in inner.node if scores.origin in node.output).op_type = "Identity"
    del inner.output[:]
    for item in has_batch_axis:
        inner.output.add(name=item.tensor)
    prune(inner)
    model = at_opset(graph.model, OPSET)
    image_input.standardise(model.graph)
    standardise_outputs(model.graph, has_batch_axis)
    return replace(graph, model=model)


def _run_each(graph: OnnxGraph, batches: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    session = graph.session()
    return np.stack([session.run(None, {IMAGES: batch})[0][0] for batch in batches])


def _signature(
    model: onnx.ModelProto,
    image_input: ImageInput,
    values: Mapping[ScoresOutput, Any],
    has_batch_axis: Mapping[ScoresOutput, bool],
    is_raw: bool,
) -> OnnxSignature:
    """`has_batch_axis` has the outputs that are served, and `values` has all."""
    scores, *more = has_batch_axis
    is_float = (value := values[scores]).dtype.kind == "f"
    is_as_given = is_float and scores.tensor == scores.name and scores.scale == 1
    is_as_given &= all(values[item].dtype == value.dtype for item in more)
    is_as_given &= not is_raw or all(has_batch_axis.values())

    def shape(item: ScoresOutput) -> tuple[int, ...]:
        return tuple(values[item].shape[1:] if has_batch_axis[item] else [values[item].size])

    return OnnxSignature.model_validate(
        {
            "input_name": image_input.name,
            "input_dtype": image_input.dtype.name,
            "channels_last": image_input.channels_last,
            "output_name": scores.name,
            "output_dtype": value.dtype.name if is_float else "float32",
            "output_shape": shape(scores),
            "output_kind": "raw" if is_raw else _OUTPUT_KINDS.get(scores.operator, "logits"),
            "more_outputs": [{"name": item.name, "shape": shape(item)} for item in more],
            "other_outputs": [item.name for item in values if item not in has_batch_axis],
            "has_other_form": not (is_as_given and image_input.has_batch_axis),
            "metadata": {item.key: item.value for item in model.metadata_props},
        }
    )


def _notes_on_runtimes(graph: OnnxGraph) -> tuple[str, ...]:
    if private := private_operators(graph.model):
        return (
            f"TensorRT lacks its operators {', '.join(private[:3])}, so it needs ONNX Runtime. "
            "That runs it in its own precision, and on the CPU wherever it has no kernel for the "
            "GPU. There, the file from before it was quantised or optimised may be much faster",
        )
    if graph.is_quantised:
        return (
            "it is quantised already, and stays as it is in any --precision. Unless that is "
            "symmetric int8 in Q/DQ nodes, TensorRT refuses it, and ONNX Runtime runs it. On a "
            "GPU, the file from before it was quantised may then be much faster",
        )
    return ()
