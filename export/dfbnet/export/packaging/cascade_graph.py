"""A bundle's chain as one ONNX graph.

Each segment is the body of an `If`, and holds that of the next:

    if any row arrives:
        run the segment on those rows, and take its answers for them
        the next segment, for the rows that do not pass the gate
        write the answers over those of the segment before
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.card import ModelCard
from dfbnet.engines.bundle.onnx_signature import OnnxSignature
from dfbnet.engines.images.normalised import to_levels
from dfbnet.engines.runtime.decision import fuse, passes
from dfbnet.engines.runtime.task import task_of, to_logits
from dfbnet.export.packaging.segment_graph import read_segments
from dfbnet.export.packaging.tracer import Traced, Tracer, onnx_type

PRODUCER = "dfbnet"
_PREFIX = "dfbnet/"
# Undoing the normalisation leaves a level slightly off, which int8 can turn into another answer.
# Rounding to this fraction restores it, and is too fine to matter to a value between levels.
_LEVEL_STEP = 2**-8


@dataclass(frozen=True)
class ExtraTensors:
    thresholds: str
    exit: str


def extra_tensors(signature: OnnxSignature) -> ExtraTensors:
    """Their names, which give way to the user's."""
    taken = (signature.input_name, signature.output_name)
    return ExtraTensors(*(f"dfbnet_{n}" if n in taken else n for n in ("thresholds", "exit")))


def input_shape(card: ModelCard, signature: OnnxSignature) -> tuple[int, int, int]:
    """For one image."""
    height, width, channels = card.preprocessing.shape
    return (height, width, channels) if signature.channels_last else (channels, height, width)


def cascade_model(bundle: Bundle, signature: OnnxSignature) -> ir.Model:
    return _Cascade(bundle, signature).model()


class _Cascade:
    def __init__(self, bundle: Bundle, signature: OnnxSignature) -> None:
        self._manifest = manifest = bundle.manifest
        self._signature = signature
        self._task = task_of(manifest)
        self._gives_probabilities = signature.output_kind == "probabilities"
        paths = [bundle.path(graph.file) for graph in manifest.segments]
        self._segments, self._opset = read_segments(paths, _PREFIX)

        row = input_shape(manifest, signature)
        images = _declared(signature.input_name, signature.input_dtype, "batch", *row)
        thresholds = _declared(extra_tensors(signature).thresholds, "float32", manifest.exits)
        # An input that is also an initializer may be left out.
        thresholds.const_value = ir.tensor(np.array(manifest.thresholds, np.float32))
        self._graph = ir.Graph(
            [images, thresholds],
            [],
            nodes=[],
            initializers=[thresholds],
            opset_imports={"": self._opset},
            name=manifest.name,
        )
        self._tracer = Tracer(self._graph, _PREFIX)
        self._images, self._thresholds = (Traced(self._tracer, item) for item in self._graph.inputs)

    def model(self) -> ir.Model:
        op, signature = self._tracer.op, self._signature
        count = op("Shape", np.int64, self._images, end=1)
        exits = op("Expand", np.int32, np.int32(0), count)
        blank = exits[..., None].astype(np.float32) + np.zeros(len(self._manifest.labels), "f")
        answers, exits = self._run_if_any(0, exits == 0, self._images, [], None, blank, exits)

        outputs = {
            signature.output_name: (self._as_the_original(answers), signature.output_shape),
            extra_tensors(signature).exit: (exits, ()),
        }
        for name, (output, row) in outputs.items():
            output.value.name, output.value.shape = name, ir.Shape(["batch", *row])
            self._graph.outputs.append(output.value)
        # What feeds a segment was appended to it.
        self._graph.sort()
        # The lowest, so that older runtimes open it.
        version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self._opset)])
        return ir.Model(self._graph, ir_version=version, producer_name=PRODUCER)

    def _run_if_any(
        self,
        index: int,
        arriving: Any,
        source: Any,
        scores_so_far: list[Any],
        earlier: tuple[Any, Any] | None,
        *results: Any,
    ) -> list[Any]:
        """`results` are answers and exits. Those of the rows that arrive are written over."""
        tracer, body = self._tracer, self._segments[index].graph
        rows = tracer.op("NonZero", np.int64, arriving).transpose(1, 0)
        with tracer.inside(body):
            taken = rows[..., 0]
            earlier = earlier and (earlier[0][taken], earlier[1][taken])
            own = self._run(index, source[taken], [item[taken] for item in scores_so_far], earlier)
            for old, new in zip(results, own, strict=True):
                body.outputs.append(tracer.op("ScatterND", old.dtype, old, rows, new).value)
        with tracer.inside(skip := ir.Graph([], [], nodes=[], name=f"skip_{index + 1}")):
            skip.outputs.extend(tracer.op("Identity", old.dtype, old).value for old in results)
        any_arrive = tracer.op("Size", np.int64, rows) > 0
        dtypes = [item.dtype for item in results]
        return tracer.ops("If", dtypes, any_arrive, then_branch=body, else_branch=skip)

    def _run(
        self, index: int, source: Any, scores_so_far: list[Any], earlier: tuple[Any, Any] | None
    ) -> list[Any]:
        """The answers and exits of rows that have all reached this segment."""
        segment, task, tracer = self._segments[index], self._task, self._tracer
        fed = source if index else self._as_pixels(source)
        ir.convenience.replace_all_uses_with(segment.source, fed.value)
        scores: Any = Traced(tracer, segment.scores)
        scores_so_far = [*scores_so_far, scores]
        answers = scores
        if not self._gives_probabilities:
            # From the graph, not from the scores, so that the main stream's are the original's.
            logits = Traced(tracer, segment.scores_input())
            answers = -logits if task.spec.has_sigmoids else logits

        gates = task.gate_at(scores, index, segment.features is None, earlier)
        left: Any = passes(gates, self._thresholds[..., index])
        exits = np.ones_like(gates, np.int32) * (index + 1)
        if segment.features is None:
            fused = fuse(scores_so_far)
            if not self._gives_probabilities:
                fused = to_logits(fused, task.spec).astype(np.float32)
            return [np.where(left[..., None], answers, fused), exits]
        features, earlier = Traced(tracer, segment.features), (scores.argmax(-1), gates)
        return self._run_if_any(index + 1, ~left, features, scores_so_far, earlier, answers, exits)

    def _as_pixels(self, images: Any) -> Any:
        """In floats, which the first segment's cast takes as well as it takes uint8."""
        recipe, channels_last = self._manifest.preprocessing, self._signature.channels_last
        levels: Any = to_levels(images, recipe, channels_last)
        return np.rint(levels / _LEVEL_STEP) * _LEVEL_STEP

    def _as_the_original(self, answers: Any) -> Any:
        op, signature = self._tracer.op, self._signature
        if signature.output_kind == "log-probabilities":
            answers = op("LogSoftmax", np.float32, answers, axis=1)
        if math.prod(signature.output_shape) == 1:
            # The softmax of (a, b) is the sigmoid of b - a.
            answers = answers[..., 1] - (0 if self._gives_probabilities else answers[..., 0])
        shaped = op("Reshape", np.float32, answers, [0, *signature.output_shape])
        return shaped.astype(signature.output_dtype)


def _declared(name: str, dtype: str, *shape: int | str) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(onnx_type(dtype)), shape=ir.Shape(shape))
