"""A strict stand-in for a GPU, under the product's real CUDA and TensorRT run-time code.

It shows that the calls are right and in the right order. It says nothing about NVIDIA's kernels,
or about speed.
"""

import shutil
import sys

import pytest

import dfbnet.engines  # noqa: F401  (Before ONNX Runtime loads, to turn its telemetry off.)

# isort: split
from standin import cuda_bindings, nvimgcodec, onnxruntime_cuda, pycuda_driver, tensorrt_runtime
from standin.gpu import Gpu

can_decode = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and a C++ compiler"
)
DRIVER_LIBRARIES = ("cuda-bindings", "pycuda")


def install(monkeypatch, driver_library):
    # Not at the top, where it would cost every test the import of torch.
    from standin import torch_cuda

    gpu = Gpu()
    for library in (cuda_bindings, nvimgcodec, tensorrt_runtime, onnxruntime_cuda, torch_cuda):
        library.install(gpu, monkeypatch)
    if driver_library == "pycuda":
        pycuda_driver.install(gpu, monkeypatch)
    else:
        pycuda_driver.uninstall(monkeypatch)
    return gpu
