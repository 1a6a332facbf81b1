"""ONNX Runtime, reading and writing the chain's own buffers on either device."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from dfbnet.engines.backends.cuda import CudaDevice
from dfbnet.engines.backends.host import HostDevice
from dfbnet.engines.backends.interfaces import Binding, Launch
from dfbnet.engines.bundle import Bundle
from dfbnet.engines.errors import BackendError
from dfbnet.engines.manifest import Graph

_ERRORS_ONLY = 3


class OnnxRuntimeBackend:
    def __init__(
        self, bundle: Bundle, graphs: Sequence[Graph], device: HostDevice | CudaDevice
    ) -> None:
        self._device = device
        self._run_options = onnxruntime.RunOptions()
        paths = {graph: bundle.path(graph.file) for graph in graphs}
        if isinstance(device, CudaDevice):
            # The chain waits for the stream itself, once, after it has queued the download.
            self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
            self._sessions = {graph: _cuda_session(path, device) for graph, path in paths.items()}
        else:
            self._sessions = {
                graph: cpu_session(path, device.threads) for graph, path in paths.items()
            }

    def prepare(self, binding: Binding, batch: int) -> Launch:
        session = self._sessions[binding.graph]
        bound = session.io_binding()
        place = ("cpu", 0) if self._device.gpu is None else ("cuda", self._device.gpu)
        for buffer in (binding.input, *binding.outputs):
            bind = bound.bind_input if buffer is binding.input else bound.bind_output
            spec = buffer.spec
            bind(spec.name, *place, np.dtype(spec.dtype), (batch, *spec.shape), buffer.address)
        return partial(session.run_with_iobinding, bound, self._run_options)


def cpu_session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = _options(threads)
    # Each session has its own threads. Left spinning, they would starve the next segment's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _cuda_session(path: Path, device: CudaDevice) -> onnxruntime.InferenceSession:
    provider = "CUDAExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise BackendError("this build of ONNX Runtime has no CUDA; install onnxruntime-gpu")
    # Finds the CUDA and cuDNN libraries that pip installed for PyTorch, without importing it.
    onnxruntime.preload_dlls()
    settings = {
        "device_id": str(device.gpu),
        "user_compute_stream": str(device.stream_handle),
        # TF32 keeps 10 bits of mantissa, too few for the fp32 tolerance.
        "use_tf32": "0",
    }
    session = onnxruntime.InferenceSession(
        path, _options(threads=1), providers=[(provider, settings)], enable_fallback=False
    )
    # A provider whose libraries are missing is dropped with no more than a log line.
    if provider not in session.get_providers():
        raise BackendError("ONNX Runtime's CUDA provider did not load; it needs CUDA 13 and cuDNN")
    return session


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    return options
