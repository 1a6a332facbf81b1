"""Times and scores a candidate as it would be served, on the real back end."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.evaluation.timing import Effort, Load, time_in_turns
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.engines.terminal import track
from dfbnet.export.int8.sample import BATCH, FEW, Int8Sample
from dfbnet.export.optimizer.score_cache import CHUNK, Arrays, ScoreCache
from dfbnet.export.target import ServingTarget
from dfbnet.export.trial_graphs import TrialGraph, TrialGraphs
from dfbnet.models.attach.candidate import Outputs
from dfbnet.models.attach.traffic import Traffic
from dfbnet.models.folding import fold_in_modules
from dfbnet.models.networks.network import Normalise
from dfbnet.models.synthetic import synthetic_pixels

_EFFORT = Effort(seconds=0.5, rounds=5)


class BackendBench:
    def __init__(
        self,
        target: ServingTarget,
        main: nn.Module,
        traffic: Traffic,
        scores: ScoreCache,
        scratch: Path,
    ) -> None:
        """It raises if the back end cannot run `main`, whose time all costs are shares of."""
        self.target = target
        self._graphs = TrialGraphs(target, scratch)
        self._traffic = traffic
        self._scores = scores
        self._preprocessing = traffic.images.preprocessing
        self._probes = synthetic_pixels(2, self._preprocessing)
        self._tried: dict[str, TrialGraph] = {}
        self.int8_obstacle = target.int8_obstacle
        # The ranges must come from images that the search would have used in any case.
        if len(traffic.images) < 2 * FEW[1]:
            self.int8_obstacle = self.int8_obstacle or f"int8 takes {2 * FEW[1]} images"
        self.offers_int8 = self.int8_obstacle is None
        self._main = self._prepare(main, "the model", int8=False)
        with self._opened(self._main) as workspace:
            _run(workspace, list(self._probes.numpy()))
        self.main_outputs: Outputs = partial(self._outputs, self._main)

    def measure(self, network: nn.Module, name: str, int8: bool) -> tuple[float, Outputs]:
        graph = self._tried[name] = self._prepare(network, name, int8)
        return self._time(graph), partial(self._outputs, graph)

    def reopened(self, name: str) -> AbstractContextManager[Workspace]:
        """A network that was measured, for another race."""
        return self._opened(self._tried[name])

    @cached_property
    def _int8_ranges(self) -> Tensor:
        sample = Int8Sample.of(self._traffic.first(FEW[1]).paths, self._preprocessing, few=True)
        return torch.from_numpy(sample.for_ranges)

    @torch.no_grad()
    def _prepare(self, network: nn.Module, name: str, int8: bool) -> TrialGraph:
        module = _Features(nn.Sequential(Normalise(self._preprocessing), network)).eval()
        shapes = [output.shape[1:] for output in module(self._probes)]
        # The `torch` back end moves what it is given.
        if (dtype := self._graphs.dtype(int8)) != torch.float32 or self.target.backend == "torch":
            fold_in_modules(module := copy.deepcopy(module))
            module.to(dtype)
        ranges = self._int8_ranges if int8 else None
        return self._graphs.prepare(name, module, self._probes, shapes, ranges)

    def _time(self, graph: TrialGraph) -> float:
        rows, images = self.target.batch_size, self._traffic.images
        pixels = list(images[[row % len(images) for row in range(rows)]].numpy())
        with self._opened(graph) as branch, self._opened(self._main) as main:
            for workspace in (branch, main):
                _run(workspace, pixels)
            # Without the upload, which a chain makes once, however many exits it has.
            loads = [Load(partial(item.replay, 0, rows), rows) for item in (branch, main)]
            # As in service, the branch runs a few times for each run of the main stream.
            own, whole = time_in_turns(main.device, loads, (1, 0, 0, 0), _EFFORT).ms
        return own / whole

    def _outputs(self, graph: TrialGraph, count: int) -> Iterator[Tensor]:
        with ExitStack() as stack:
            workspace = cache(lambda: stack.enter_context(self._opened(graph, usable_cores())))

            def score(rows: range) -> Arrays:
                return {"outputs": _run(workspace(), list(self._traffic.images[rows].numpy()))}

            for start in track(range(0, count, CHUNK), f"Running {graph.name}"):
                rows = range(start, min(start + CHUNK, count))
                images = self._traffic.digests[rows.start : rows.stop]
                key = (graph.graph.file.sha256, self.target.backend, self.target.gpu, images)
                yield torch.from_numpy(self._scores.get(key, partial(score, rows))["outputs"])

    def _opened(
        self, graph: TrialGraph, threads: int | None = None
    ) -> AbstractContextManager[Workspace]:
        batch = self.target.batch_size
        most = max(BATCH, batch) if self.target.gpu is None else batch
        return self._graphs.opened([graph], [most], threads)


class _Features(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (self.network(pixels).float(),)


def _run(workspace: Workspace, pixels: Sequence[Pixels]) -> np.ndarray:
    outputs = []
    with workspace.device:
        for start in range(0, len(pixels), workspace.max_batch):
            rows = [
                ImageRow(item, (), lambda _: None) for item in pixels[start:][: workspace.max_batch]
            ]
            workspace.upload(rows)
            outputs.append(workspace.run(0, len(rows), lambda *_: ()))
    return np.concatenate(outputs)
