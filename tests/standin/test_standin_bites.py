"""Breaks the product's GPU code on purpose, one line at a time. Each break must stop the load."""

import inspect
import sys
import textwrap

import pytest

from dfbnet.engines import BackendError, Classifier
from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.cuda_graphs import GraphRecorder
from dfbnet.engines.backends.devices.cuda_lane import CudaLane
from dfbnet.engines.backends.devices.pycuda_driver import PycudaDriver
from dfbnet.engines.backends.tensorrt import builder
from dfbnet.engines.backends.tensorrt.backend import TensorRtBackend, _RtxCompiler
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.placement import Placement
from dfbnet.engines.runtime.workspace import Workspace

WRONG_SCORES = "away from the bundle's stored"

BREAKS = {
    "no wait before reading": (
        CudaLane.wait,
        "self._driver.synchronize(self._stream)",
        "pass",
        WRONG_SCORES,
    ),
    "no wait for a launch that others follow": (
        *(CudaLane.wait, "self._driver.await_event(self._done)", "pass", WRONG_SCORES),
    ),
    "no context": (Chain.run, "with workspace.device:", "if True:", "no context is current"),
    "pageable memory": (
        *(
            CudaLane._sources,
            "len(some)) * size])",
            "len(some)) * size].copy())",
            "pageable",
        ),
    ),
    "the default stream": (TensorRtBackend.__init__, "device.stream", "0", "the default stream"),
    "a short buffer": (
        CudaDevice.allocate,
        "rows * spec.row_bytes",
        "rows * spec.row_bytes - 1",
        "out of range",
    ),
    "a misaligned tensor": (
        *(TensorRtBackend.prepare, "buffer.address", "buffer.address + 16", "misaligned"),
    ),
    "a call that TensorRT dropped": (
        *(TensorRtBackend.prepare, "execute_async_v3", "execute_async_v2", "no attribute"),
    ),
    "a dropped context": (
        *(TensorRtBackend.prepare, "self._contexts.append(context)", "self._contexts = [context]"),
        "was destroyed",
    ),
    "lazy kernels": (_RtxCompiler.__init__, ".EAGER", ".LAZY", "fallback kernels"),
    "the wrong profile": (
        *(TensorRtBackend.prepare, "buckets.index(batch)", "0", "outside the profile"),
    ),
    "scratch for the smallest engine": (
        *(TensorRtBackend.__init__, "max(1, ", "min(", "too little scratch"),
    ),
    "no wait for pixels that are uploaded during a launch": (
        *(CudaLane.upload, "driver.queue_wait(self._stream, self._landed)", "pass", WRONG_SCORES),
    ),
    "no compaction": (
        Placement.read,
        "return parking, filling",
        "return parking, ()",
        WRONG_SCORES,
    ),
    "no parking": (Placement.write, "return moves", "return ()", WRONG_SCORES),
    "a launch too small": (
        *(Workspace.launch, "bisect_left(self.buckets, len(rows))", "0", WRONG_SCORES),
    ),
}
PYCUDA_BREAKS = {
    "a dropped allocation": (PycudaDriver.allocate, "self._allocations.append", "", "freed"),
    "a call that it lacks": (PycudaDriver.synchronize, ".synchronize()", ".sync()", "no attribute"),
}


def rewrite(monkeypatch, function, old, new):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1
    made = {}
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)


@pytest.mark.parametrize("name", BREAKS)
def test_a_break_is_caught(name, unchecked_gpu, bundle, monkeypatch):
    function, old, new, symptom = BREAKS[name]
    rewrite(monkeypatch, function, old, new)
    with pytest.raises((BackendError, AttributeError), match=symptom):
        Classifier.load(bundle, backend="tensorrt")


@pytest.mark.parametrize("driver_library", ["pycuda"])
@pytest.mark.parametrize("name", PYCUDA_BREAKS)
def test_a_break_of_pycudas_calls_is_caught(name, unchecked_gpu, bundle, monkeypatch):
    function, old, new, symptom = PYCUDA_BREAKS[name]
    rewrite(monkeypatch, function, old, new)
    with pytest.raises((BackendError, AttributeError), match=symptom):
        Classifier.load(bundle, backend="tensorrt")


def test_a_plan_that_allocates_as_it_runs_is_caught(unchecked_gpu, own_bundle, monkeypatch):
    rewrite(monkeypatch, builder._configure, "is_rtx(trt)", "False")
    Classifier.load(own_bundle, backend="tensorrt").close()
    assert set(unchecked_gpu.violations) == {"this launch cannot be captured"}


def test_a_capture_with_no_first_run_is_caught(unchecked_gpu, bundle, monkeypatch):
    rewrite(monkeypatch, GraphRecorder.record, "range(_WARM_UP_RUNS)", "()")
    rewrite(monkeypatch, TensorRtBackend.prepare, "        launch()\n", "")
    Classifier.load(bundle, backend="tensorrt").close()
    assert set(unchecked_gpu.violations) == {"this launch cannot be captured"}


def test_a_harmless_rewrite_still_loads(gpu, bundle, monkeypatch):
    rewrite(monkeypatch, CudaLane.wait, "return self._downloaded", "return self._downloaded[:]")
    with Classifier.load(bundle, backend="tensorrt") as classifier:
        assert classifier.backend == "tensorrt"
