"""Runs a candidate as it would be served: as an ONNX graph, on the real back end."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.backends.selection import open_workspace
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import TOLERANCES, Graph, Manifest, TensorSpec
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import BackendError, first_line
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.chain import ImageRow
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.engines.terminal import track
from dfbnet.export.graphs import to_onnx
from dfbnet.export.int8.graph import quantise_graph
from dfbnet.export.int8.sample import BATCH, FEW, Int8Sample
from dfbnet.export.optimizer.score_cache import CHUNK, Arrays, ScoreCache
from dfbnet.export.optimizer.target import ServingTarget
from dfbnet.export.staging import store
from dfbnet.models.attach.candidate import Outputs
from dfbnet.models.attach.traffic import Traffic
from dfbnet.models.folding import fold_in_modules
from dfbnet.models.networks.network import Normalise
from dfbnet.models.synthetic import synthetic_pixels

_TIMING_ROUNDS = 9


class BackendBench:
    def __init__(
        self, target: ServingTarget, traffic: Traffic, scores: ScoreCache, scratch: Path
    ) -> None:
        self._target = target
        self._traffic = traffic
        self._scores = scores
        self._scratch = scratch
        self._preprocessing = traffic.images.preprocessing
        self._probes = synthetic_pixels(2, self._preprocessing)
        # The ranges must come from images that the search would have used in any case.
        self.offers_int8 = target.allows_int8 and len(traffic.images) >= 2 * FEW[1]

    def main_outputs(self, network: nn.Module) -> Outputs:
        self._main = self._export(network, "the model", int8=False)
        return partial(self._outputs, self._main)

    def measure(self, network: nn.Module, name: str, int8: bool) -> tuple[float, Outputs]:
        bundle = self._export(network, name, int8)
        key = ("cost", self._target, self._main.manifest.main_stream, bundle.manifest.main_stream)
        cost = self._scores.get(key, partial(self._time, bundle))["cost"]
        return cost.item(), partial(self._outputs, bundle)

    @cached_property
    def _int8_sample(self) -> Int8Sample:
        return Int8Sample.of(self._traffic.first(FEW[1]).paths, self._preprocessing, few=True)

    @torch.no_grad()
    def _export(self, network: nn.Module, name: str, int8: bool) -> Bundle:
        """A bundle in form only: its one graph gives features, and it has no probes."""
        target, folder = self._target, Path(tempfile.mkdtemp(dir=self._scratch))
        module: nn.Module = _Features(nn.Sequential(Normalise(self._preprocessing), network)).eval()
        (width,) = module(self._probes).shape[1:]
        if target.precision == "fp16" and not int8:
            fold_in_modules(module := copy.deepcopy(module))
            module.half()
        file = store(folder, "graph", ".onnx", to_onnx(module, self._probes, "pixels", ["scores"]))
        if int8:
            path, ranging = folder / file.name, self._int8_sample.for_ranges
            inputs = partial(np.split, ranging, len(ranging) // BATCH)
            file = store(
                folder, "int8", ".onnx", quantise_graph(path, inputs, None, target.gpu is None)
            )
            path.unlink()
        graph = Graph(
            file=file,
            input=TensorSpec(name="pixels", dtype="uint8", shape=self._preprocessing.shape),
            features=None,
            scores=TensorSpec(name="scores", dtype="float32", shape=(width,)),
        )
        manifest = Manifest.model_construct(
            name=name,
            precision=target.precision,
            tolerance=TOLERANCES[target.precision],
            max_batch=target.batch_size
            if target.gpu is not None
            else max(BATCH, target.batch_size),
            main_stream=graph,
        )
        return Bundle(folder, manifest)

    def _time(self, bundle: Bundle) -> Arrays:
        rows, threads = self._target.batch_size, self._target.threads
        pixels = list(
            self._traffic.images[[row % len(self._traffic.images) for row in range(rows)]].numpy()
        )
        with self._opened(self._main, threads) as main, self._opened(bundle, threads) as branch:
            for workspace in (main, branch):
                _run(workspace, pixels)
            # As in service, the branch runs a few times for each run of the main stream.
            turns = (main, branch, branch, branch)
            rounds = [[_seconds(item, rows) for item in turns] for _ in range(_TIMING_ROUNDS)]
        return {"cost": np.median([np.mean(own) / whole for whole, *own in rounds], keepdims=True)}

    def _outputs(self, bundle: Bundle, count: int) -> Iterator[Tensor]:
        with ExitStack() as stack:
            workspace = cache(lambda: stack.enter_context(self._opened(bundle, usable_cores())))

            def score(rows: range) -> Arrays:
                return {"outputs": _run(workspace(), list(self._traffic.images[rows].numpy()))}

            for start in track(range(0, count, CHUNK), f"Running {bundle.manifest.name}"):
                rows = range(start, min(start + CHUNK, count))
                images = self._traffic.digests[rows.start : rows.stop]
                key = (bundle.manifest.main_stream, self._target.backend, self._target.gpu, images)
                yield torch.from_numpy(self._scores.get(key, partial(score, rows))["outputs"])

    @contextmanager
    def _opened(self, bundle: Bundle, threads: int | None) -> Iterator[Workspace]:
        gpu, graphs = self._target.gpu, [bundle.manifest.main_stream]
        try:
            device = HostDevice(threads) if gpu is None else _FullBatchesOnly(gpu)
            workspace = open_workspace(bundle, graphs, self._target.backend, device)
        except Exception as error:  # Each library has its own types, and none is documented.
            raise BackendError(
                f"{self._target.backend} cannot run {bundle.manifest.name}: {first_line(error)}"
            ) from error
        with closing(device):
            yield workspace


class _Features(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.network(pixels)
        return features.float()


class _FullBatchesOnly(CudaDevice):
    """TensorRT tunes each bucket on its own, which takes minutes for a large network."""

    def buckets(self, max_batch: int) -> Sequence[int]:
        return (max_batch,)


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


def _seconds(workspace: Workspace, rows: int) -> float:
    """On the pixels that it ran last. A chain uploads them once, however many exits it has."""
    with workspace.device:
        return workspace.time_launch(0, rows, repeats=1)
