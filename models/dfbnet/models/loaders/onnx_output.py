"""The scores behind an output of an ONNX file, and the nodes that make float32 rows of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from dfbnet.models.loaders.onnx_input import IMAGES
from dfbnet.models.loaders.onnx_nodes import REARRANGE, NodeWriter, is_product, scalar
from dfbnet.models.loaders.outputs import ModelOutput, read_by_a_classifier

SCORES = "dfbnet_scores"
_ACTIVATIONS = ("Softmax", "Sigmoid", "LogSoftmax")
# These give labels, or a map to them. The scores are what they read.
_DECIDERS = ("ZipMap", "ArgMax", "TopK")
# Where a quantised operator has the scale of its result among its inputs, if not last but one.
_SCALE_AT = {"QLinearConv": 6, "QLinearConcat": 0, "QGemm": 7}


@dataclass(frozen=True)
class ScoresOutput:
    name: str
    # The output itself, or what a decider reads to make it.
    tensor: str
    # The result of the last operator that does more than rearrange, scale and round, and its type.
    origin: str
    operator: str = ""
    # The scores are `scale * (tensor - zero)`.
    scale: float = 1
    zero: float = 0
    is_rounded: bool = False
    # Nothing but their layout and type changes after `operator`.
    is_untouched: bool = True
    labels: tuple[str, ...] = ()

    @property
    def is_a_fraction(self) -> bool:
        """Whether the scores are out of 1, 100 or 255. A rating may be a sigmoid out of 5 or 10."""
        return self.is_rounded or round(1 / self.scale) in (1, 100, 255)

    @classmethod
    def all_of(cls, graph: onnx.GraphProto) -> list[Self]:
        makers = {name: node for node in graph.node for name in node.output}
        return [cls._behind(item.name, makers)._traced(graph, makers) for item in graph.output]

    @classmethod
    def all_as_they_are(cls, graph: onnx.GraphProto) -> list[Self]:
        return [cls(item.name, item.name, item.name) for item in graph.output]

    @classmethod
    def _behind(cls, name: str, makers: dict[str, onnx.NodeProto]) -> Self:
        node = makers.get(name)
        while node and node.op_type in (*REARRANGE, "Cast", "ArrayFeatureExtractor"):
            node = makers.get(node.input[node.op_type == "ArrayFeatureExtractor"])
        if not (node and node.op_type in _DECIDERS):
            return cls(name, name, name)
        labels = [item.decode() for given in node.attribute for item in given.strings]
        labels += (str(item) for given in node.attribute for item in given.ints)
        return cls(name, node.input[0], node.input[0], labels=tuple(labels))

    def _traced(self, graph: onnx.GraphProto, makers: dict[str, onnx.NodeProto]) -> Self:
        """Back from the tensor, to the operator that gave the scores their meaning."""
        found, factor, has_scale = self, 1.0, False
        while node := makers.get(found.origin):
            operator, operand = node.op_type, next(iter(node.input), "")
            if operator.startswith(("QuantizeLinear", "QLinear", "QGemm")) and not has_scale:
                at = 1 if operator == "QuantizeLinear" else _SCALE_AT.get(operator, -2)
                scale, zero, *_ = *(scalar(graph, name) for name in node.input[at:]), 0, 0
                found = replace(found, scale=scale or 1, zero=zero or 0)
            if operator in ("QuantizeLinear", "DequantizeLinear"):
                found, has_scale = replace(found, is_rounded=True, is_untouched=False), True
            elif operator in ("Round", "Floor") or _casts_to_integers(node):
                found = replace(found, is_rounded=True, is_untouched=False)
            elif operator == "Mul" and (by := _constant_factor(graph, node)):
                operand, factor = by[0], factor * by[1]
                found = replace(found, is_untouched=False)
            elif operator == "Clip":
                found = replace(found, is_untouched=False)
            elif operator not in (*REARRANGE, "Cast"):
                plain = operator.removeprefix("QLinear")
                is_rounded = found.is_rounded or plain != operator
                # Probabilities may be given out of 100, or of 255. Logits are as they come.
                scale = found.scale / (factor if plain in ("Softmax", "Sigmoid") else 1)
                return replace(found, operator=plain, scale=scale, is_rounded=is_rounded)
            found = replace(found, origin=operand)
        return found

    def as_rows(self, values: NDArray[Any], count: int) -> NDArray[np.float32]:
        return (values.reshape(count, -1).astype(np.float32) - self.zero) * np.float32(self.scale)

    def write_rows(self, writer: NodeWriter, has_batch_axis: bool) -> str:
        """The same as `as_rows`, in the graph."""
        if has_batch_axis:
            rows = writer.add("Flatten", self.tensor)
        else:
            count = writer.add("Shape", IMAGES, end=1)
            shape = writer.add("Concat", count, writer.constant([-1]), axis=0)
            rows = writer.add("Reshape", self.tensor, shape)
        rows = writer.add("Cast", rows, to=TensorProto.FLOAT)
        if (self.scale, self.zero) != (1, 0):
            rows = writer.add("Sub", rows, writer.constant(np.float32(self.zero)))
            rows = writer.add("Mul", rows, writer.constant(np.float32(self.scale)))
        return rows


def standardise_outputs(
    graph: onnx.GraphProto, has_batch_axis: Mapping[ScoresOutput, bool]
) -> None:
    """Makes these outputs, side by side, the graph's only one."""
    writer = NodeWriter(graph, "dfbnet_output")
    parts = [item.write_rows(writer, has_axis) for item, has_axis in has_batch_axis.items()]
    if len(parts) > 1:
        writer.add("Concat", *parts, axis=1)
    writer.nodes[-1].output[0] = SCORES
    graph.node.extend(writer.nodes)
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(SCORES, TensorProto.FLOAT, [None] * 2))


def row_shape(value: NDArray[Any], count: int) -> tuple[int, ...]:
    """One image's part of an output for `count` images, which may have no batch axis."""
    return value.shape[1:] if value.shape[:1] == (count,) else value.shape


def describe_outputs(
    graph: onnx.GraphProto, outputs: Sequence[ScoresOutput], values: Sequence[Any], count: int
) -> list[ModelOutput]:
    """`values` are the outputs' tensors, for `count` images."""
    makers = {name: node for node in graph.node for name in node.output}
    features = read_by_a_classifier(
        (item.tensor for item in outputs),
        lambda name: makers[name].input if name in makers else (),
        lambda name: is_product(makers[name]),
    )

    described = []
    for item, value in zip(outputs, values, strict=True):
        shape = None
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
            shape = row_shape(value, count)
            # One integer with no scale is the id of a class.
            is_id = value.dtype.kind != "f" and value.size == count and item.scale == 1
            shape = None if is_id else shape
        is_decision = item.tensor != item.name and not item.labels
        facts = item.origin in features, item.operator in _ACTIVATIONS, is_decision
        first = np.empty(0) if shape is None else item.as_rows(value, 1)[0, : math.prod(shape)]
        described.append(ModelOutput(item.name, shape, first, *facts))
    return described


def _casts_to_integers(node: onnx.NodeProto) -> bool:
    kinds = (item.i for item in node.attribute if node.op_type == "Cast" and item.name == "to")
    return any(helper.tensor_dtype_to_np_dtype(kind).kind in "iu" for kind in kinds)


def _constant_factor(graph: onnx.GraphProto, node: onnx.NodeProto) -> tuple[str, float] | None:
    """What a `Mul` multiplies, and by how much."""
    for operand, other in (node.input, node.input[::-1]):
        if factor := scalar(graph, other):
            return operand, factor
    return None
