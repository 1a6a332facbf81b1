"""Exports one segment as an ONNX graph, and checks it against PyTorch."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from dfbnet.engines.allocator import release_freed_memory
from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.manifest import Graph, StoredFile, TensorSpec
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.export.staging import store
from dfbnet.export.user_onnx import splice_imported
from dfbnet.models.tracing.interpreter import onnx_calls
from dfbnet.models.tracing.onnx_graph import OnnxGraph
from dfbnet.models.tracing.onnx_opsets import OPSET, private_operators
from dfbnet.models.tracing.tracer_warnings import silenced_tracers

_WORTH_COLLECTING = 2**26


def to_onnx(
    segment: nn.Module, example: Tensor, input_name: str, outputs: Sequence[str]
) -> OnnxGraph:
    # ONNX can raise the opset of a graph, but seldom lower it.
    calls = onnx_calls(segment)
    opset = max([OPSET, *(item.opset for item in calls)])
    release_freed_memory()
    with silenced_tracers(), _naming_the_operator():
        program = torch.onnx.export(
            segment,
            (example,),
            input_names=[input_name],
            output_names=list(outputs),
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=opset,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    del program
    if sum(weight.nbytes for weight in segment.state_dict().values()) > _WORTH_COLLECTING:
        # The exporter's copies of the weights are in reference cycles.
        gc.collect()
        release_freed_memory()
    graph = (spliced := splice_imported(model, calls, opset)).model.graph
    # These hold stack traces, and so paths, which would make the hash differ by machine.
    for item in (graph, *graph.node, *graph.value_info):
        del item.metadata_props[:]
    return spliced


def store_graph(folder: Path, role: str, graph: OnnxGraph) -> tuple[StoredFile, StoredFile | None]:
    """Returns the graph's file, and the file of its weights if those are external."""
    content = graph.model.SerializeToString()
    if graph.weights is None and not private_operators(graph.model):
        onnx.checker.check_model(content)
    weights = (
        None if graph.weights is None else store(folder, "weights", ".data", graph.weights.data)
    )
    return store(folder, role, ".onnx", content), weights


def check_graph(
    path: Path,
    graph: Graph,
    inputs: Tensor,
    expected: Sequence[Tensor],
    batches: Sequence[int],
    tolerance: float,
) -> None:
    """`expected` is PyTorch's fp32 output for `inputs`, whose rows are repeated as needed."""
    release_freed_memory()
    session = cpu_session(path, usable_cores())
    specs: list[TensorSpec] = [spec for spec in (graph.features, graph.scores) if spec]
    for batch in batches:
        rows = np.arange(batch) % len(inputs)
        feed = {graph.input.name: inputs.numpy()[rows].astype(graph.input.dtype)}
        results = session.run([spec.name for spec in specs], feed)
        for spec, result, reference in zip(specs, results, expected, strict=True):
            # Features have no natural scale, so the tolerance is relative to the largest.
            allowed = tolerance * max(1.0, float(reference.abs().max()))
            difference = np.abs(result - reference.numpy()[rows]).max()
            if not difference <= allowed:
                raise DfbnetError(
                    f"at batch {batch}, {spec.name} of {path.name} is {difference:.2g} away from "
                    f"PyTorch's, and {allowed:.2g} is allowed"
                )


@contextmanager
def _naming_the_operator() -> Iterator[None]:
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        # Only the innermost error names the operator.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise DfbnetError(f"the network has no ONNX form: {first_line(cause)}") from error
