"""A bundle's chain as one ONNX graph.

Each segment is the body of an `If`, which runs only if some row has not left:

    run the segment on those rows, and write its answers over theirs
    keep the rows that do not pass the gate

The `If`s follow one another. Nested, each would cost ONNX Runtime a copy of all the weights in it.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.bundle.onnx_signature import OnnxOutput, OnnxSignature
from dfbnet.engines.bundle.task_spec import TaskSpec
from dfbnet.engines.images.normalised import to_levels
from dfbnet.engines.runtime.decision import answers_by_outcome, passes
from dfbnet.engines.runtime.task import to_logits
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.tasks.confidence_cut import ConfidenceCut
from dfbnet.engines.runtime.tasks.filter import Filter
from dfbnet.engines.triton.signature import unused_name
from dfbnet.export.packaging.segment_graph import read_segments
from dfbnet.export.packaging.tracer import Traced, Tracer, onnx_type

PRODUCER = "dfbnet"
_PREFIX = "dfbnet/"
# Undoing the normalisation leaves a pixel value slightly off, which in int8 can change an answer.
# Rounding to this fraction restores it, and is too fine to matter to a non-integer value.
_PIXEL_STEP = 2**-8


@dataclass(frozen=True)
class ExtraTensors:
    thresholds: str
    exit: str
    # For a filter, and for a confidence cut.
    kept: str
    accepted: str

    def verdict(self, task: TaskSpec) -> str | None:
        return self.kept if task.rules else self.accepted if task.accept_above else None


def extra_tensors(signature: OnnxSignature) -> ExtraTensors:
    taken = [signature.input_name, *(item.name for item in signature.outputs)]
    return ExtraTensors(*(unused_name(item.name, taken) for item in fields(ExtraTensors)))


def default_signature(metadata: ModelMetadata) -> OnnxSignature:
    """For a model that came in another form."""
    if not metadata.task.is_raw:
        return OnnxSignature(output_shape=(len(metadata.labels),))
    first, *more = (OnnxOutput(name=i.name, shape=(i.size,)) for i in metadata.task.outputs)
    return OnnxSignature(
        input_name=unused_name("images", metadata.task.columns),
        output_name=first.name,
        output_shape=first.shape,
        output_kind="raw",
        more_outputs=tuple(more),
    )


def input_shape(metadata: ModelMetadata, signature: OnnxSignature) -> tuple[int, int, int]:
    """The shape of one image."""
    height, width, channels = metadata.preprocessing.shape
    return (height, width, channels) if signature.channels_last else (channels, height, width)


def cascade_model(bundle: Bundle, signature: OnnxSignature, takes_thresholds: bool) -> ir.Model:
    model = _Cascade(bundle, signature).model()
    # Never an input with a default, which some runtimes would ignore in silence.
    if not takes_thresholds:
        thresholds = model.graph.inputs.pop()
        thresholds.const_value = ir.tensor(np.array(bundle.manifest.thresholds, np.float32))
        model.graph.register_initializer(thresholds)
    return model


class _Survivors(NamedTuple):
    """The rows that have not left, as one `If` hands them to the next."""

    # Their indices in the batch.
    indices: Any
    features: Any
    # The previous exit's gates, and the scores of each exit so far.
    gates: Any
    scores: list[Any]


class _Cascade:
    def __init__(self, bundle: Bundle, signature: OnnxSignature) -> None:
        self._manifest = manifest = bundle.manifest
        self._signature = signature
        self._task = task_of(manifest)
        self._gives_scores = signature.output_kind in ("probabilities", "raw")
        paths = [bundle.path(graph.file) for graph in manifest.segments]
        self._segments, self._opsets = read_segments(paths, _PREFIX)

        row = input_shape(manifest, signature)
        images = _declared(signature.input_name, signature.input_dtype, "batch", *row)
        thresholds = _declared(extra_tensors(signature).thresholds, "float32", manifest.exits)
        self._graph = ir.Graph(
            [images, thresholds],
            [],
            nodes=[],
            opset_imports=self._opsets,
            name=manifest.name,
        )
        self._tracer = Tracer(self._graph, _PREFIX)
        self._images, self._thresholds = (Traced(self._tracer, item) for item in self._graph.inputs)

    def model(self) -> ir.Model:
        op, signature = self._tracer.op, self._signature
        exits = op("Expand", np.int32, np.int32(0), op("Shape", np.int64, self._images, end=1))
        answers = exits[..., None].astype(np.float32) + np.zeros(self._manifest.score_count, "f")
        survivors = _Survivors(self._indices(exits == 0), self._images, None, [])
        for index in range(self._manifest.exits):
            answers, exits, *rest = self._run_if_any(index, survivors, [answers, exits])
            survivors = _Survivors(rest[0], rest[1], rest[2], rest[3:]) if rest else survivors

        extra, outputs = extra_tensors(signature), self._as_the_original(answers)
        outputs[extra.exit] = exits, ()
        if verdict := extra.verdict(self._task.spec):
            outputs[verdict] = self._verdict(answers), ()
        for name, (output, row) in outputs.items():
            output.value.name, output.value.shape = name, ir.Shape(["batch", *row])
            self._graph.outputs.append(output.value)
        # The nodes that feed a segment were appended after it.
        self._graph.sort()
        # The lowest IR version, so that older runtimes open it.
        opset = onnx.helper.make_opsetid("", self._opsets[""])
        version = onnx.helper.find_min_ir_version_for([opset])
        return ir.Model(self._graph, ir_version=version, producer_name=PRODUCER)

    def _run_if_any(self, index: int, survivors: _Survivors, results: list[Any]) -> list[Any]:
        """The batch's answers and exits and, except after the last segment, the new survivors."""
        tracer, body = self._tracer, self._segments[index].graph
        with tracer.inside(body):
            inside = _Survivors(*map(self._captured, survivors))
            own, remaining = self._run(index, inside)
            outputs = [
                tracer.op("ScatterND", old.dtype, old, inside.indices[..., None], new)
                for old, new in zip(self._captured(results), own, strict=True)
            ]
            outputs += remaining
            body.outputs.extend(item.value for item in outputs)
        with tracer.inside(skip := ir.Graph([], [], nodes=[], name=f"skip_{index + 1}")):
            skip.outputs.extend(tracer.op("Identity", old.dtype, old).value for old in results)
            skip.outputs.extend(self._empty(item).value for item in self._no_survivors(index))
        any_left = tracer.op("Size", np.int64, survivors.indices) > 0
        dtypes = [item.dtype for item in outputs]
        return tracer.ops("If", dtypes, any_left, then_branch=body, else_branch=skip)

    def _captured(self, outer: Any) -> Any:
        """Tensors from outside an `If`, each read by one node inside it.

        If several read one, OpenCV overwrites it too early, from a net's second run on.
        """
        if isinstance(outer, list):
            return [*map(self._captured, outer)]
        return None if outer is None else self._tracer.op("Identity", outer.dtype, outer)

    def _run(self, index: int, survivors: _Survivors) -> tuple[list[Any], list[Any]]:
        """Returns the survivors' answers and exits, and the tensors of the rows that remain."""
        segment, task, tracer = self._segments[index], self._task, self._tracer
        source = survivors.features if index else self._as_pixels(survivors.features)
        ir.convenience.replace_all_uses_with(segment.source, source.value)
        scores: Any = Traced(tracer, segment.scores)
        answers, scores_so_far = scores, [*survivors.scores, scores]
        if segment.features is not None:
            answers = task.early_answer(scores)
        if not self._gives_scores:
            # From the graph, not from the scores, so that the full model's logits are unchanged.
            logits = Traced(tracer, segment.scores_input())
            answers = -logits if task.spec.has_sigmoids else logits

        earlier = (survivors.scores[-1].argmax(-1), survivors.gates) if index else None
        gates = task.gate_at(scores, index, segment.features is None, earlier)
        left: Any = passes(gates, self._thresholds[..., index])
        exits = np.ones_like(gates, np.int32) * (index + 1)
        if segment.features is None:
            fused = answers_by_outcome(task, scores_so_far)[-1]
            if not self._gives_scores:
                fused = to_logits(fused, task.spec).astype(np.float32)
            return [np.where(left[..., None], answers, fused), exits], []
        tensors = (survivors.indices, Traced(tracer, segment.features), gates, *scores_so_far)
        remaining = self._indices(~left)
        return [answers, exits], [item[remaining] for item in tensors]

    def _no_survivors(self, index: int) -> list[NDArray[Any]]:
        """The types and shapes of the tensors that a segment hands on, with no rows."""
        graph = self._manifest.segments[index]
        if graph.features is None:
            return []
        features, scores = (
            np.empty((0, *t.shape), t.dtype) for t in (graph.features, graph.scores)
        )
        return [np.empty(0, np.int64), features, np.empty(0), *[scores] * (index + 1)]

    def _empty(self, like: NDArray[Any]) -> Any:
        """OpenVINO takes an empty constant for a scalar, and so refuses a graph that has one.

        With int8 that is wanted: it would give an exit's scores far from those that were certified.
        """
        if "int8" in self._manifest.precision:
            return self._tracer.as_type(like)
        zero = ir.tensor(np.zeros(1, like.dtype))
        return self._tracer.op("ConstantOfShape", like.dtype, like.shape, value=zero)

    def _indices(self, mask: Any) -> Any:
        return self._tracer.op("NonZero", np.int64, mask).transpose(1, 0)[..., 0]

    def _as_pixels(self, images: Any) -> Any:
        """Pixels as floats, which the first segment's cast takes as well as it takes uint8."""
        preprocessing, channels_last = self._manifest.preprocessing, self._signature.channels_last
        pixels: Any = to_levels(images, preprocessing, channels_last)
        return np.rint(pixels / _PIXEL_STEP) * _PIXEL_STEP

    def _as_the_original(self, answers: Any) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """Each output by its name, with its shape for one image."""
        op, signature, start = self._tracer.op, self._signature, 0
        if signature.output_kind == "log-probabilities":
            answers = op("LogSoftmax", np.float32, answers, axis=1)
        if signature.output_kind != "raw" and math.prod(signature.output_shape) == 1:
            # The softmax of (a, b) is the sigmoid of b - a.
            answers = (answers[..., 1] - (0 if self._gives_scores else answers[..., 0]))[..., None]
        outputs = {}
        for item in signature.outputs:
            own = answers[..., np.arange(start, start := start + math.prod(item.shape))]
            shaped = op("Reshape", np.float32, own, [0, *item.shape])
            outputs[item.name] = shaped.astype(signature.output_dtype), item.shape
        return outputs

    def _verdict(self, answers: Any) -> Any:
        """Whether each image is kept, or accepted."""
        task, op = self._task, self._tracer.op
        if isinstance(task, Filter):
            return task.is_kept(answers)
        assert isinstance(task, ConfidenceCut)
        if not self._gives_scores:
            answers = op("Sigmoid" if task.spec.has_sigmoids else "Softmax", np.float32, answers)
        return task.is_accepted(answers)


def _declared(name: str, dtype: str, *shape: int | str) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(onnx_type(dtype)), shape=ir.Shape(shape))
