"""ONNX Runtime, reading and writing the chain's own buffers on either device."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.bundle.bundle import Bundle, GraphFolder
from dfbnet.engines.bundle.manifest import FULL_MODEL_PRECISION, Graph
from dfbnet.engines.errors import BackendError
from dfbnet.engines.runtime.interfaces import Binding, Launch

_CUDA = "CUDAExecutionProvider"
_ERRORS_ONLY = 3


def open_backend(
    bundle: Bundle | GraphFolder, graphs: Sequence[Graph], device: HostDevice | CudaDevice
) -> "_OnCpu | _OnCuda":
    if isinstance(device, CudaDevice):
        return _OnCuda(bundle, device)
    return _OnCpu(bundle, graphs, device)


class _OnCpu:
    def __init__(
        self, bundle: Bundle | GraphFolder, graphs: Sequence[Graph], device: HostDevice
    ) -> None:
        self._sessions = {
            graph: cpu_session(bundle.path(graph.file_for(on_cpu=True)), device.threads)
            for graph in graphs
        }

    def prepare(self, binding: Binding, batch: int) -> Launch:
        session = self._sessions[binding.graph]
        return partial(session.run_with_iobinding, _bind(session, binding, batch, "cpu", 0))


class _OnCuda:
    def __init__(self, bundle: Bundle | GraphFolder, device: CudaDevice) -> None:
        # Finds the CUDA and cuDNN libraries that pip installed for PyTorch, without importing it.
        onnxruntime.preload_dlls()
        self._bundle = bundle
        self._gpu = device.gpu or 0
        precision = bundle.precision
        is_exact = FULL_MODEL_PRECISION.get(precision, precision) == "fp32"
        self._settings = {
            "device_id": str(self._gpu),
            "user_compute_stream": str(device.stream),
            # TF32 is too coarse for the fp32 tolerance. In fp16, 0 would rule out tensor cores.
            "use_tf32": "0" if is_exact else "1",
        }
        self._recorder = device.recorder
        # A capture must not wait for the stream. Any other run must: only then does ONNX Runtime
        # free the pinned memory that the run staged its arguments in.
        self._no_wait = onnxruntime.RunOptions()
        self._no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # The only references to the sessions, whose memory the CUDA graphs point into.
        self._runs: list[Callable[[object], None]] = []
        device.resources.callback(self._runs.clear)

    def prepare(self, binding: Binding, batch: int) -> Launch:
        # One session per bucket, since a session that sees a new shape replans its convolutions.
        options = _options(threads=1)
        # With every shape known, none is worked out on the host, which a CUDA graph would miss.
        options.add_free_dimension_override_by_name("batch", batch)
        session = onnxruntime.InferenceSession(
            self._bundle.path(binding.graph.file),
            options,
            providers=[(_CUDA, self._settings)],
            enable_fallback=False,
        )
        # A provider whose libraries are missing is dropped with no more than a log line.
        if _CUDA not in session.get_providers():
            raise BackendError("ONNX Runtime's CUDA provider did not load; it needs CUDA and cuDNN")
        bound = _bind(session, binding, batch, "cuda", self._gpu)
        runs, index = self._runs, len(self._runs)
        runs.append(partial(session.run_with_iobinding, bound))
        return lambda: runs[index](self._no_wait if self._recorder.is_capturing else None)


def cpu_session(model: Path | bytes, threads: int) -> onnxruntime.InferenceSession:
    options = _options(threads)
    # Each session has its own threads. Left spinning, they would starve the next segment's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _bind(
    session: onnxruntime.InferenceSession, binding: Binding, batch: int, kind: str, number: int
) -> onnxruntime.IOBinding:
    bound = session.io_binding()
    for buffer in (binding.input, *binding.outputs):
        bind = bound.bind_input if buffer is binding.input else bound.bind_output
        spec = buffer.spec
        bind(spec.name, kind, number, np.dtype(spec.dtype), (batch, *spec.shape), buffer.address)
    return bound


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    return options
