"""The `torch` back end: the checkpoint's own segments, on the chain's buffers."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.backends.libraries import check_torch_precision
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import Graph
from dfbnet.engines.errors import BackendError
from dfbnet.engines.runtime.interfaces import Binding, Buffer, Launch
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.segments import cut
from dfbnet.models.tracing.interpreter import uses_onnx

# Some PyTorch releases abort if one memory pool is destroyed while another is in use.
_POOLS = threading.RLock()


def open_backend(
    bundle: Bundle, graphs: Sequence[Graph], device: HostDevice | CudaDevice
) -> "TorchBackend":
    manifest = bundle.manifest
    check_torch_precision(manifest.precision)
    network = Checkpoint.load(bundle.path(manifest.checkpoint)).network
    segments, full_model = cut(network, task_of(manifest), manifest.precision)
    every = dict(zip(manifest.segments, segments, strict=True))
    every[manifest.main_stream] = full_model
    return TorchBackend({graph: every[graph] for graph in graphs}, device)


class TorchBackend:
    def __init__(self, modules: Mapping[Graph, nn.Module], device: HostDevice | CudaDevice) -> None:
        """Takes ownership of the modules, each of which returns its graph's outputs as a tuple."""
        if any(map(uses_onnx, modules.values())):
            raise BackendError("this model came as ONNX; use the tensorrt or onnxruntime back end")
        self._device = device
        self._place = (
            torch.device("cpu") if device.gpu is None else torch.device("cuda", device.gpu)
        )
        if isinstance(device, HostDevice):
            torch.set_num_threads(device.threads)
        elif not torch.cuda.is_available():
            raise BackendError(f"PyTorch {torch.__version__} cannot use CUDA here")

        self._modules = {graph: _moved(module, self._place) for graph, module in modules.items()}
        if isinstance(device, CudaDevice):
            # The weights went up on PyTorch's stream, which ours does not wait for.
            torch.cuda.current_stream(self._place).synchronize()
            self._stream = torch.cuda.ExternalStream(device.stream, self._place)
            with torch.cuda.device(self._place):
                self._activations = torch.cuda.MemPool()
            # The CUDA graphs point into the weights and the pool, so both live until the end.
            device.resources.callback(self._release)

    def prepare(self, binding: Binding, batch: int) -> Launch:
        source = self._view(binding.input, batch)
        targets = [self._view(buffer, batch) for buffer in binding.outputs]
        launch = partial(_execute, self._modules[binding.graph], source, targets)
        if isinstance(self._device, HostDevice):
            return launch
        # As a decorator, it is entered anew for each launch.
        return self._on_our_stream()(launch)

    @contextmanager
    def _on_our_stream(self) -> Iterator[None]:
        # In a private pool, the activations' addresses are never handed to another tensor.
        pool = torch.cuda.use_mem_pool(self._activations, self._place)
        # The pool first: PyTorch will not enter one on a stream that someone else is capturing.
        with _POOLS, pool, torch.cuda.stream(self._stream), _exact_and_capturable():
            yield

    def _release(self) -> None:
        with _POOLS:
            self._modules.clear()
            del self._activations

    def _view(self, buffer: Buffer, batch: int) -> Tensor:
        if isinstance(self._device, HostDevice):
            return torch.from_numpy(self._device.arrays[buffer][:batch])
        interface = {
            "version": 2,
            "shape": (batch, *buffer.spec.shape),
            "typestr": np.dtype(buffer.spec.dtype).str,
            "data": (buffer.address, False),
        }
        return torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=interface), device=self._place
        )


def _moved(module: nn.Module, place: torch.device) -> nn.Module:
    return module.to(place, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


@torch.no_grad()
def _execute(module: nn.Module, source: Tensor, targets: Sequence[Tensor]) -> None:
    for target, result in zip(targets, module(source), strict=True):
        target.copy_(result)


@contextmanager
def _exact_and_capturable() -> Iterator[None]:
    """TF32 is too coarse for the fp32 tolerance, and cuDNN's benchmark mode frees memory.

    `cudnn.flags` will not do: it raises if the host program has set `fp32_precision`.
    """
    with ExitStack() as restore:
        for owner, name, value in (
            (torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
            (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
            (torch.backends.cudnn, "benchmark", False),
        ):
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
