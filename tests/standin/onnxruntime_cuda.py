"""ONNX Runtime's CUDA provider."""

from pathlib import Path
from unittest.mock import create_autospec

import onnxruntime

from standin.kernels import DTYPES, CpuSession, run_graph, session_for, tensors_of

CUDA = "CUDAExecutionProvider"
NO_WAIT = "disable_synchronize_execution_providers"


def install(gpu, monkeypatch):
    gpu.onnxruntime_loads_cuda = True

    def open_session(path, sess_options, providers, **others):
        if providers == ["CPUExecutionProvider"] or not gpu.onnxruntime_loads_cuda:
            return CpuSession(path, sess_options, providers=["CPUExecutionProvider"], **others)
        ((name, settings),) = providers
        gpu.require(name == CUDA, "an unknown provider")
        gpu.onnxruntime_tf32 = settings["use_tf32"]
        return CudaSession(gpu, Path(path).read_bytes(), int(settings["user_compute_stream"]))

    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", create_autospec(onnxruntime.preload_dlls))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    for ours, real in ((CudaSession, CpuSession), (CudaBinding, onnxruntime.IOBinding)):
        assert {name for name in vars(ours) if not name.startswith("_")} <= set(dir(real))


class CudaSession:
    def __init__(self, gpu, model, stream):
        self._gpu, self._session, self._stream = gpu, session_for(model), stream
        self._batch = None

    def __del__(self):
        if self._stream not in self._gpu.streams:
            self._gpu.violations.append("a session outlived its stream")

    def get_providers(self):
        return [CUDA, "CPUExecutionProvider"]

    def io_binding(self):
        return CudaBinding(self._gpu, self._session)

    def run_with_iobinding(self, iobinding, run_options=None):
        (batch,), addresses = iobinding._batches, dict(iobinding._addresses)
        gpu = self._gpu
        gpu.require(self._batch in (None, batch), "a new shape makes cuDNN plan again")
        self._batch = batch
        queue = gpu.stream(self._stream)
        queue.enqueue(lambda: run_graph(gpu, self._session, batch, addresses))
        if run_options and run_options.get_run_config_entry(NO_WAIT) == "1":
            gpu.require(queue.captured is not None, "a run that never waits leaks pinned memory")
        else:
            queue.wait()


class CudaBinding:
    def __init__(self, gpu, session):
        self._gpu = gpu
        self._tensors = {tensor.name: tensor for tensor in tensors_of(session)}
        self._addresses, self._batches = {}, set()

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        tensor = self._tensors[name]
        self._gpu.require((device_type, device_id) == ("cuda", 0), "bound to the wrong device")
        self._gpu.require(element_type == DTYPES[tensor.type], "the wrong type")
        self._gpu.require(list(shape[1:]) == tensor.shape[1:], "the wrong shape")
        self._addresses[name] = buffer_ptr
        self._batches.add(shape[0])

    bind_output = bind_input
