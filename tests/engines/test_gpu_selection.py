"""Drivers, GPUs and installs that do not work together, and what the user is told."""

import logging
import sys
from importlib import metadata
from types import SimpleNamespace

import onnxruntime
import pytest

from dfbnet.engines import BackendError, Classifier
from dfbnet.engines.backends import libraries
from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.discovery import open_driver
from dfbnet.engines.backends.selection import BACKENDS, no_gpu_reason
from dfbnet.engines.cli.options import load_model
from dfbnet.export.bundled_model import default_precision
from dfbnet.export.exporter import export_bundle
from helpers import forcing, save_images
from torch_fixtures import quick_tracing  # noqa: F401

FAULTS = {
    "a CUDA 11 driver": ({"driver_version": 11080}, "only up to 11.8; update the NVIDIA driver"),
    "a CUDA 12 driver": ({"driver_version": 12040}, "up to 12.4; update the NVIDIA driver to 580"),
    "a Volta GPU": ({"compute_capability": (7, 0)}, "has dropped the Stand-in; install"),
    "an exclusive GPU": ({"is_taken": True}, "takes no more work"),
}


def warnings_in(caplog):
    """Ours. TensorRT's builder has its own to say of a machine with no driver."""
    warnings = (
        record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING
    )
    return [warning for warning in warnings if not warning.startswith("TensorRT: ")]


@pytest.fixture
def tensorrt_package(gpu, monkeypatch, tmp_path):
    """Installs a `tensorrt` with this source, and leaves the stand-in as TensorRT-RTX."""

    def install(source):
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", sys.modules["tensorrt"])
        monkeypatch.delitem(sys.modules, "tensorrt")
        (tmp_path / "tensorrt.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_pycuda_is_used_where_it_is_installed(gpu, driver_library):
    assert open_driver().library == driver_library
    assert (no_gpu_reason(), default_precision()) == (None, "fp16")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_gpu_that_cannot_be_used_gets_one_warning_and_fp32(gpu, bundle, fault, caplog):
    changes, remedy = FAULTS[fault]
    vars(gpu).update(changes)
    assert default_precision() == "fp32"
    with Classifier.load(bundle) as classifier:
        assert classifier.device == "cpu"
    (warning,) = warnings_in(caplog)
    assert remedy in warning
    with pytest.raises(BackendError, match=f"cannot use GPU 0: .*{remedy}"):
        Classifier.load(bundle, device=0)


@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
@pytest.mark.slow
def test_an_old_driver_does_not_stop_an_export(gpu, smallest_checkpoint_file, tmp_path, caplog):
    gpu.driver_version = 12040
    exported = export_bundle(smallest_checkpoint_file, tmp_path, default_precision(), max_batch=1)
    assert (exported.backend, exported.bundle.manifest.precision) == ("onnxruntime", "fp32")
    assert len(warnings_in(caplog)) == 1


def test_the_built_in_model_is_fp32_if_it_ends_up_on_the_cpu(gpu, bundle_in, monkeypatch, caplog):
    def out_of_memory(*_, **__):
        raise BackendError("out of memory")

    monkeypatch.setattr(CudaDevice, "allocate", out_of_memory)
    context = SimpleNamespace(obj=lambda device: bundle_in[default_precision(device)])
    model = load_model(context, None, None)
    assert (model.device, model.bundle.manifest.precision) == ("cpu", "fp32")
    (warning,) = warnings_in(caplog)
    assert warning.count("out of memory") == len(BACKENDS)


def test_an_old_driver_runs_the_cuda_12_build_of_tensorrt(gpu, bundle, monkeypatch):
    gpu.driver_version = 12020
    monkeypatch.setattr(metadata, "distributions", lambda name: [name] if "cu12" in name else [])
    with Classifier.load(bundle) as classifier:
        assert classifier.backend == "tensorrt"
    with pytest.raises(BackendError, match="ONNX Runtime is built for CUDA 13"):
        Classifier.load(bundle, backend="onnxruntime")


def test_cpu_builds_of_the_libraries_are_named(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    cpu_build = SimpleNamespace(read_text=lambda _: "debug = False\ncuda: Optional[str] = None\n")
    monkeypatch.setattr(libraries.metadata, "distribution", lambda _: cpu_build)
    for cause in ("PyTorch has no CUDA", "install onnxruntime-gpu", "pip install tensorrt"):
        assert cause in no_gpu_reason()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libnvinfer.so.11: cannot open')", r"does not load \(libnvinfer"),
        ("raise OSError('wrong ELF class')", r"does not load \(wrong ELF"),
        ("import tensorrt_bindings_that_are_gone", r"does not load \(No module"),
        ("__version__ = '10.0.1'", "10.0.1 is too old; install 10.1 or later"),
        ("", "is incomplete"),
    ],
)
@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
def test_a_broken_tensorrt_is_named_and_hides_nothing(
    tensorrt_package, bundle, monkeypatch, source, cause
):
    tensorrt_package(source)
    with Classifier.load(bundle) as classifier:
        assert classifier.backend == "tensorrt"
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(BackendError, match=cause):
        Classifier.load(bundle, backend="tensorrt")


@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
@pytest.mark.slow
def test_a_broken_tensorrt_does_not_stop_an_export(
    tensorrt_package, smallest_checkpoint_file, monkeypatch, tmp_path, caplog
):
    tensorrt_package("raise ImportError('libnvinfer.so.11: cannot open')")
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    assert (
        export_bundle(smallest_checkpoint_file, tmp_path / "b", "fp16", max_batch=1).backend
        != "tensorrt"
    )
    assert "No engines are built: tensorrt does not load" in caplog.text


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failed_capture_falls_back_to_plain_launches(
    gpu, bundle, pixels, scores, backend, caplog
):
    gpu.breaks_captures = True
    with Classifier.load(bundle, backend=backend) as classifier:
        (answer,) = classifier.classify(pixels[:1], forcing(2))
    assert answer.probabilities == pytest.approx(scores[2, 0], abs=1e-4)
    assert gpu.graph_launches == 0
    assert ["without a CUDA graph" in warning for warning in warnings_in(caplog)] == [True] * 3


@pytest.mark.parametrize(
    ("capability", "backend", "causes"),
    [
        pytest.param((9, 0), "onnxruntime", ["TensorRT-RTX does not support"], id="H100"),
        pytest.param((10, 0), "torch", ["RTX does not support", "has no kernels"], id="B200"),
    ],
)
@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
@pytest.mark.slow
def test_a_library_is_not_used_on_a_gpu_that_it_lacks(
    gpu, smallest_checkpoint_file, tmp_path, caplog, capability, backend, causes
):
    gpu.compute_capability = capability
    export_bundle(smallest_checkpoint_file, tmp_path, "fp16", max_batch=1)
    assert "No engines are built: TensorRT-RTX does not support" in caplog.text
    with Classifier.load(tmp_path) as classifier:
        assert (classifier.backend, gpu.builds) == (backend, 0)
    assert all(cause in warnings_in(caplog)[-1] for cause in causes)


@pytest.mark.parametrize(
    ("precision", "tf32"),
    [("fp32", "0"), ("int8-branches", "0"), ("fp16", "1"), ("int8-branches-fp16", "1")],
)
@pytest.mark.slow
def test_only_an_fp32_full_model_gives_up_the_tensor_cores(
    stand_in, smallest_checkpoint_file, bundle_in, pixels, tmp_path, precision, tf32
):
    if "int8" in precision:
        data, out = save_images(pixels, tmp_path), tmp_path / "bundle"
        export_bundle(
            smallest_checkpoint_file, out, precision, data=data, max_batch=1, min_agreement=0
        )
    else:
        out = bundle_in[precision]
    gpu = stand_in("cuda-bindings")
    Classifier.load(out, backend="onnxruntime").close()
    assert gpu.onnxruntime_tf32 == tf32
