"""Breaks the product's GPU code on purpose, one line at a time. Each break must stop the load."""

import inspect
import sys
import textwrap

import pytest

from dfbnet.engines import BackendError, Classifier
from dfbnet.engines.backends import cuda_graphs, trt_builder
from dfbnet.engines.backends.cuda import CudaDevice
from dfbnet.engines.backends.trt import TensorRtBackend
from dfbnet.engines.chain import Chain
from dfbnet.engines.workspace import Workspace

WRONG_SCORES = "away from the bundle's stored"

BREAKS = {
    "no wait before reading": (CudaDevice.download, "self.synchronize()", "pass", WRONG_SCORES),
    "no context": (Chain.run, "with self.workspace.device:", "if True:", "no context is current"),
    "pageable memory": (
        *(CudaDevice.allocate, "self._driver.pagelocked_empty", "np.empty", "pageable"),
    ),
    "the default stream": (CudaDevice.upload, ", self._stream", "", "the default stream"),
    "a dropped allocation": (
        *(CudaDevice.allocate_bytes, "self.resources.callback(allocation.free)", "", "freed"),
    ),
    "a short buffer": (CudaDevice.allocate, "rows * spec", "(rows - 1) * spec", "out of range"),
    "a misaligned tensor": (
        *(TensorRtBackend.prepare, "buffer.address", "buffer.address + 16", "misaligned"),
    ),
    "a call that TensorRT dropped": (
        *(TensorRtBackend.prepare, "execute_async_v3", "execute_async_v2", "no attribute"),
    ),
    "a call that pycuda lacks": (
        *(CudaDevice.synchronize, "_stream.synchronize", "_stream.sync", "no attribute"),
    ),
    "a dropped context": (
        *(TensorRtBackend.prepare, "self._contexts.append(context)", "", "was destroyed"),
    ),
    "the wrong profile": (
        *(TensorRtBackend.prepare, "self._buckets.index(batch)", "0", "outside the profile"),
    ),
    "scratch for the smallest engine": (
        *(TensorRtBackend.__init__, "max(1, ", "min(", "too little scratch"),
    ),
    "a capture with no first run": (
        *(cuda_graphs.capture, "enqueue()\n    device", "device", "cannot be captured"),
    ),
    "no compaction": (Workspace.compact, "if row != hole", "if False", WRONG_SCORES),
    "a launch too small": (
        *(Workspace.run, "bisect_left(self.buckets, count)", "0", WRONG_SCORES),
    ),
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


def test_a_plan_that_allocates_as_it_runs_is_caught(unchecked_gpu, own_bundle, monkeypatch):
    rewrite(monkeypatch, trt_builder._configure, "_is_rtx(trt)", "False")
    with pytest.raises(BackendError, match="cannot be captured"):
        Classifier.load(own_bundle, backend="tensorrt")


def test_a_harmless_rewrite_still_loads(gpu, bundle, monkeypatch):
    rewrite(monkeypatch, CudaDevice.download, "self.synchronize()", "self._stream.synchronize()")
    with Classifier.load(bundle, backend="tensorrt") as classifier:
        assert classifier.backend == "tensorrt"
