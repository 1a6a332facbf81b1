"""Runs a network on the sample's images as it would be served: same back end, same precision."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from torch import Tensor, nn

from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.row import ImageRow
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.export.int8.sample import BATCH
from dfbnet.export.optimizer.pixel_store import PixelStore
from dfbnet.export.optimizer.sample import Sample
from dfbnet.export.target import ServingTarget
from dfbnet.export.trial_graphs import TrialGraph, TrialGraphs
from dfbnet.models.folding import fold_in_modules
from dfbnet.models.networks.network import Normalise
from dfbnet.models.synthetic import synthetic_pixels
from dfbnet.models.tracing.onnx_operator import copy_network


class Runner:
    def __init__(
        self, target: ServingTarget, sample: Sample, pixels: PixelStore, scratch: Path
    ) -> None:
        self.target = target
        self.sample = sample
        self.pixels = pixels
        self._graphs = TrialGraphs(target, scratch)

    @torch.no_grad()
    def prepare(self, network: nn.Module, name: str, int8_ranges: Tensor | None) -> TrialGraph:
        """`network` takes normalised images. Given pixels as `int8_ranges`, it is quantised."""
        preprocessing = self.sample.images.preprocessing
        module = _AsGraph(nn.Sequential(Normalise(preprocessing), network)).eval()
        example = synthetic_pixels(2, preprocessing)
        shapes = [output.shape[1:] for output in module(example)]
        dtype = self._graphs.dtype(int8=int8_ranges is not None)
        # The `torch` back end moves the module to its device, so it needs a copy.
        if dtype != torch.float32 or self.target.backend == "torch":
            fold_in_modules(module := copy_network(module))
            module.to(dtype)
        return self._graphs.prepare(name, module, example, shapes, int8_ranges)

    def opened(
        self, graph: TrialGraph, threads: int | None = None
    ) -> AbstractContextManager[Workspace]:
        batch = self.target.batch_size
        most = max(BATCH, batch) if self.target.gpu is None else batch
        return self._graphs.opened([graph], [most], threads)

    def run(self, workspace: Workspace, numbers: Sequence[int]) -> Scores:
        """The graph's output for these images of the sample."""
        return self.run_pixels(workspace, self.pixels.read(numbers))

    def run_pixels(self, workspace: Workspace, pixels: Pixels) -> Scores:
        rows = [ImageRow(item, (), lambda _: None) for item in pixels]
        outputs = []
        with workspace.device:
            for start in range(0, len(rows), workspace.max_batch):
                workspace.launch(0, rows[start : start + workspace.max_batch])
                outputs.append(workspace.collect()[-1])
        return np.concatenate(outputs)

    def seconds_per_image(self, workspace: Workspace) -> float:
        """A rough figure, for estimating the time left. The workspace must have run before."""
        started = monotonic()
        workspace.replay(0, workspace.max_batch)
        return (monotonic() - started) / workspace.max_batch


class _AsGraph(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (self.network(pixels).float(),)
