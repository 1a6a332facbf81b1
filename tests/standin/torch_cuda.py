"""The parts of `torch.cuda` that the torch back end uses. The modules compute on the CPU."""

import sys
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from dfbnet.models import torch_backend


class Pool:
    pass


def install(gpu, monkeypatch):
    current = {"stream": None, "pool": None}
    execute, real_as_tensor = torch_backend._execute, torch.as_tensor

    @contextmanager
    def setting(name, value):
        current[name] = value
        yield
        current[name] = None

    @contextmanager
    def use_mem_pool(pool, device):
        capturing = current["stream"] and gpu.stream(current["stream"]).captured is not None
        gpu.require(not capturing, "a pool was entered in a capture that PyTorch did not begin")
        with setting("pool", weakref.ref(pool)):
            yield

    def is_available():
        """To the back end alone: PyTorch's tracers and training would go to the real driver."""
        return sys._getframe(1).f_globals is vars(torch_backend)

    def as_tensor(data, dtype=None, device=None):
        if not isinstance(data, SimpleNamespace):
            return real_as_tensor(data, dtype=dtype, device=device)
        gpu.require(device == torch.device("cuda", 0), "this would copy to another device")
        view = data.__cuda_array_interface__
        return torch.from_numpy(gpu.tensor_at(view["data"][0], view["shape"], view["typestr"]))

    def enqueue(module, source, targets):
        if current["stream"] is None:
            return execute(module, source, targets)
        gpu.require(current["pool"], "a graph's activations must be in a private pool")
        pool, weights = current["pool"], weakref.ref(module)

        def kernel():
            gpu.require(pool() and weights(), "the pool or the weights were freed")
            gpu.record_launch("", source.numpy())
            execute(weights(), source, targets)

        return gpu.stream(current["stream"]).enqueue(kernel)

    for name, behaviour in {
        "is_available": is_available,
        "current_stream": lambda device: SimpleNamespace(synchronize=lambda: None),
        "device": lambda device: nullcontext(),
        "ExternalStream": lambda handle, device: handle,
        "stream": lambda stream: setting("stream", stream),
        "MemPool": Pool,
        "use_mem_pool": use_mem_pool,
    }.items():
        monkeypatch.setattr(torch.cuda, name, behaviour)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(torch_backend, "_moved", lambda module, _: module)
    monkeypatch.setattr(torch_backend, "_execute", enqueue)
