"""A bundle's segment, made ready to be the body of an `If`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import onnx
import onnx_ir as ir

from dfbnet.models.tracing.onnx_opsets import at_opset, opset_of


@dataclass(frozen=True)
class SegmentGraph:
    """`graph` has no inputs or outputs of its own."""

    graph: ir.Graph
    source: ir.Value
    features: ir.Value | None
    scores: ir.Value

    @classmethod
    def of(cls, model: onnx.ModelProto, prefix: str) -> Self:
        graph = ir.from_proto(model).graph
        _add_prefix(graph, prefix)
        (source,), (*features, scores) = graph.inputs, graph.outputs
        graph.inputs.clear()
        graph.outputs.clear()
        return cls(graph, source, features[0] if features else None, scores)

    def scores_input(self) -> ir.Value:
        """What `Task.scores` gave to its softmax or, for sigmoids, to its exponential."""
        node = self.scores.producer()
        while node and node.inputs[0]:
            if node.op_type in ("Softmax", "Exp"):
                return node.inputs[0]
            node = node.inputs[0].producer()
        raise AssertionError("every segment ends in `Task.scores`")


def read_segments(paths: list[Path], prefix: str) -> tuple[list[SegmentGraph], dict[str, int]]:
    """Returns the segments, and the opsets that they now share, by domain."""
    models = [onnx.load(path, load_external_data=False) for path in paths]
    opset, segments, opsets = max(map(opset_of, models)), [], dict[str, int]()
    for number, (path, own) in enumerate(zip(paths, models, strict=True), start=1):
        # The converter takes no more than 2 GB, so the weights are loaded after it.
        onnx.load_external_data_for_model(model := at_opset(own, opset), str(path.parent))
        segments.append(SegmentGraph.of(model, f"{prefix}segment_{number}/"))
        opsets |= {item.domain: item.version for item in model.opset_import}
    return segments, opsets


def _add_prefix(graph: ir.Graph, prefix: str) -> None:
    """Dimensions too: a runtime equates those of one name, but `batch` differs by segment."""
    values = []
    for own in (graph, *graph.subgraphs()):
        values += [*own.inputs, *own.initializers.values()]
        for node in own:
            node.name = node.name and prefix + node.name
            values += node.outputs
    for value in dict.fromkeys(values):
        value.name = value.name and prefix + value.name
        if value.shape is not None:
            value.shape = ir.Shape(
                size if isinstance(size, int) else size.value and prefix + size.value
                for size in value.shape
            )
