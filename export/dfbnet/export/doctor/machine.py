"""Versions, the driver and the GPU."""

import subprocess
from contextlib import closing
from importlib import metadata
from typing import get_args

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.discovery import find_gpu, open_driver
from dfbnet.engines.backends.selection import unusable_reason
from dfbnet.engines.bundle.manifest import Precision
from dfbnet.export.doctor.report import GpuInfo

_PACKAGES = (
    *("dfbnet", "torch", "onnx", "onnxruntime", "onnxruntime-gpu", "cuda-bindings", "pycuda"),
    *("tensorrt", "tensorrt-cu12", "tensorrt-rtx", "nvidia-nvimgcodec-cu13"),
)


def package_versions() -> dict[str, str | None]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: package.version if package else None for name, package in found.items()}


def nvidia_driver_version() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.partition("\n")[0] or None


def describe_gpu(index: int) -> GpuInfo:
    with closing(CudaDevice(index)) as device, device:
        free_memory = device.driver.free_memory()
    return GpuInfo(
        index=index,
        name=device.properties.name,
        compute_capability="{}.{}".format(*device.properties.compute_capability),
        free_memory_mib=free_memory >> 20,
        cuda="{}.{}".format(*device.properties.cuda),
        driver_library=device.driver.library,
    )


def unusable_reasons(backend: str, index: int) -> dict[Precision | None, str | None]:
    """Why the back end cannot use the GPU: at all, under None, and in each precision."""
    properties = find_gpu(open_driver(), index)
    return {
        item: unusable_reason(backend, properties, item) for item in (None, *get_args(Precision))
    }
