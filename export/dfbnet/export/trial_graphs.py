"""Runs PyTorch modules as they would be served, without the work of making a bundle of them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dfbnet.engines.allocator import release_freed_memory
from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.backends.selection import open_backend, open_workspace
from dfbnet.engines.bundle.bundle import GraphFolder
from dfbnet.engines.bundle.manifest import Graph, StoredFile, TensorSpec
from dfbnet.engines.errors import BackendError, first_line
from dfbnet.engines.runtime.interfaces import Backend
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.export.graphs import store_graph, to_onnx
from dfbnet.export.int8.graph import quantise_graph
from dfbnet.export.int8.sample import BATCH
from dfbnet.export.staging import store
from dfbnet.export.target import ServingTarget
from dfbnet.models.torch_backend import TorchBackend
from dfbnet.models.tracing.interpreter import Interpreter


@dataclass(frozen=True)
class TrialGraph:
    name: str
    graph: Graph
    # For the `torch` back end. The others read the graph's file.
    module: nn.Module | None


@dataclass(frozen=True)
class TrialGraphs:
    target: ServingTarget
    folder: Path

    def dtype(self, int8: bool) -> torch.dtype:
        """The dtype that a module must have. A CPU quantises from fp32, and TensorRT from fp16."""
        is_half = self.target.gpu is not None if int8 else self.target.precision == "fp16"
        return torch.float16 if is_half else torch.float32

    @torch.no_grad()
    def prepare(
        self,
        name: str,
        module: nn.Module,
        example: Tensor,
        shapes: Sequence[torch.Size],
        int8_ranges: Tensor | None = None,
        segment: int = 0,
    ) -> TrialGraph:
        """`module` gives any features and then scores, whose rows have these `shapes`.

        With `int8_ranges`, which are example inputs, everything except the trunk is quantised.
        """
        # A chain binds by name, so one segment's output is named as the next one's input.
        input_name = f"features_{segment}" if segment else "pixels"
        floats: Any = "float16" if self.target.precision == "fp16" else "float32"
        outputs = [f"features_{segment + 1}", "scores"][-len(shapes) :]
        if self.target.backend == "torch":
            file, kept = StoredFile(name="module", sha256=_digest(module)), module
        else:
            file, _ = store_graph(
                self.folder, "graph", to_onnx(module, example, input_name, outputs)
            )
            kept = None
        if int8_ranges is not None:
            inputs = partial(map, Tensor.numpy, int8_ranges.split(BATCH))
            features = outputs[0] if len(outputs) > 1 else None
            quantised = quantise_graph(
                self.folder / file.name, inputs, features, self.target.gpu is None
            )
            file = store(self.folder, "int8", ".onnx", quantised)
        release_freed_memory()
        graph = Graph(
            file=file,
            input=TensorSpec(
                name=input_name,
                dtype="uint8" if input_name == "pixels" else floats,
                shape=example.shape[1:],
            ),
            features=TensorSpec(name=outputs[0], dtype=floats, shape=shapes[0])
            if shapes[1:]
            else None,
            scores=TensorSpec(name="scores", dtype="float32", shape=shapes[-1]),
        )
        return TrialGraph(name, graph, kept)

    @contextmanager
    def opened(
        self, chain: Sequence[TrialGraph], buckets: Sequence[int], threads: int | None = None
    ) -> Iterator[Workspace]:
        """A GPU pads to `buckets`. The last is the largest batch."""
        target, graphs = self.target, [item.graph for item in chain]

        def backend(device: HostDevice | CudaDevice) -> Backend:
            if modules := {item.graph: item.module for item in chain if item.module is not None}:
                return TorchBackend(modules, device)
            files = GraphFolder(self.folder, target.precision, max_batch=buckets[-1])
            return open_backend(target.backend, files, graphs, device)

        try:
            gpu = target.gpu
            device = (
                HostDevice(threads or target.threads) if gpu is None else CudaDevice(gpu, buckets)
            )
            workspace = open_workspace(graphs, backend, device, [buckets[-1]] * len(graphs))
        except Exception as error:  # Each library has its own types, and none is documented.
            raise BackendError(
                f"{target} cannot run {chain[0].name}: {first_line(error)}"
            ) from error
        with closing(device):
            yield workspace


def _digest(module: nn.Module) -> str:
    """Covers all that the module's outputs depend on, as the hash of an ONNX file would."""
    digest = hashlib.sha256(repr(module).encode())
    for part in module.modules():
        if isinstance(part, Interpreter):
            digest.update(part.program.model_dump_json().encode())
    for weights in (*module.parameters(), *module.buffers()):
        digest.update(weights.detach().contiguous().numpy().data)
    return digest.hexdigest()
