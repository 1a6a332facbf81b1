"""Writes the graphs of a bundle, each checked against the network as it was trained."""

import logging
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from dfbnet.engines.bundle.manifest import (
    TOLERANCES,
    Graph,
    Precision,
    TensorSpec,
    quantised_tolerance,
)
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.task import Task, gaps_from
from dfbnet.export.graphs import check_graph, store_graph, to_onnx
from dfbnet.export.staging import store
from dfbnet.models.networks.network import BranchyNetwork
from dfbnet.models.segments import cut
from dfbnet.models.tracing.interpreter import onnx_calls

log = logging.getLogger(__name__)

_FULL_MODEL = "main-stream"


class GraphWriter:
    def __init__(
        self,
        folder: Path,
        network: BranchyNetwork,
        task: Task,
        pixels: Tensor,
        precision: Precision,
        max_batch: int,
    ) -> None:
        self._folder = folder
        self._network, self._task = network, task
        self._precision = precision
        self._batches = sorted({1, min(3, max_batch), max_batch})
        # Each cut is a copy of the network.
        self._cut = lru_cache(maxsize=1)(partial(cut, network, task, precision))
        # The reference is uncut, unfolded, and in fp32.
        self._scores = task.scores(torch.stack(network(pixels)))
        self._inputs = [pixels]
        features = network.normalise(pixels)
        for stage in list(network.stages)[:-1]:
            features = stage(features)
            self._inputs.append(features)

    def probes(self) -> Probes:
        return Probes(self._inputs[0].numpy(), self._scores.numpy())

    def write(
        self,
        segment: int | None,
        branches: Precision | None = None,
        full_model: Precision | None = None,
    ) -> Graph:
        """`segment` counts from 0, and None is the full model. The precisions are as for `cut`."""
        segments, module = self._cut(branches, full_model)
        role, first_stage, last_stage = _FULL_MODEL, 0, len(segments) - 1
        if segment is not None:
            role, module = f"segment-{segment + 1}", segments[segment]
            first_stage = last_stage = segment
        name = "the full model" if segment is None else f"segment {segment + 1}"
        log.info("Exporting %s%s", name, f" in {branches}, for int8" if branches else "")
        given, reference = self.input_spec(first_stage), self._inputs[first_stage]
        features = self.input_spec(last_stage + 1) if module.forks else None
        scores = TensorSpec(name="scores", dtype="float32", shape=self._scores.shape[2:])
        expected = [self._inputs[last_stage + 1]] if features else []
        expected.append(self._scores[last_stage])

        example = reference.to(getattr(torch, given.dtype)).contiguous()
        outputs = [spec.name for spec in (features, scores) if spec]
        file, weights = store_graph(
            self._folder, role, to_onnx(module, example, given.name, outputs)
        )
        with FlopCounterMode(display=False) as counter:
            module(example[:1])
        work = counter.get_total_flops() // 2
        is_quantised = any(item.graph().is_quantised for item in onnx_calls(module))
        graph = Graph(
            file=file,
            input=given,
            features=features,
            scores=scores,
            multiply_adds=work,
            weights_file=weights,
            tolerance=self._quantised_tolerance(last_stage) if is_quantised else None,
        )
        tolerance = graph.tolerance or TOLERANCES["fp16" if branches == "fp16" else self._precision]
        path = self._folder / file.name
        try:
            check_graph(path, graph, reference, expected, self._batches, tolerance)
        except DfbnetError:
            path.unlink()
            raise
        return graph

    def write_full_model(self, segments: Sequence[Graph]) -> Graph:
        """A lone segment is the full model already, and need not be traced again."""
        if len(segments) > 1:
            return self.write(None)
        content = (self._folder / segments[0].file.name).read_bytes()
        file = store(self._folder, _FULL_MODEL, ".onnx", content)
        return segments[0].model_copy(update={"file": file})

    def _quantised_tolerance(self, exit_index: int) -> float:
        """Changing a few pixels by 1 flips a quantised model's rounding, as another runtime may."""
        pixels = self._inputs[0].clone()
        pixels[:, ::7, ::7] ^= 1
        nudged = self._task.scores(self._network(pixels)[exit_index])
        gaps = gaps_from(nudged.numpy(), self._scores[exit_index].numpy(), self._task.spec)
        return quantised_tolerance(float(gaps.max()))

    def input_spec(self, stage: int) -> TensorSpec:
        shape = self._inputs[stage].shape[1:]
        if stage == 0:
            return TensorSpec(name="pixels", dtype="uint8", shape=shape)
        half = self._precision == "fp16"
        return TensorSpec(
            name=f"features_{stage}", dtype="float16" if half else "float32", shape=shape
        )
