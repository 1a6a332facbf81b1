"""Whether an installed library can run on a given GPU. The check does not import PyTorch."""

import platform
import re
from importlib import metadata

from dfbnet.engines.backends.devices.discovery import UPDATE_DRIVER
from dfbnet.engines.backends.devices.driver import GpuProperties
from dfbnet.engines.bundle.manifest import QUANTISED, Precision
from dfbnet.engines.errors import BackendError

# CUDA 13 dropped every GPU before Turing.
_OLDEST_FOR_CUDA_13 = (7, 5)
# ONNX Runtime's x86-64 wheels before this version have no code for the B200 and its family.
_MAY_HAVE_SM_10X = (1, 33)


def check_onnxruntime(properties: GpuProperties, _: Precision | None) -> None:
    # Imported here, so that a command which runs no model starts quickly.
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise BackendError(
            "this ONNX Runtime has no CUDA; uninstall onnxruntime, and install onnxruntime-gpu"
        )
    major = onnxruntime.cuda_version.partition(".")[0]
    check_build("ONNX Runtime", int(major) if major else None, properties)
    is_old = version_of(onnxruntime) < _MAY_HAVE_SM_10X
    if properties.compute_capability[0] == 10 and is_old and platform.machine() == "x86_64":
        raise BackendError(
            f"ONNX Runtime {onnxruntime.__version__} has no kernels for the {properties.name}; "
            "`pip install tensorrt`"
        )


def check_torch(properties: GpuProperties, precision: Precision | None) -> None:
    check_torch_precision(precision)
    try:
        source = metadata.distribution("torch").read_text("../torch/version.py") or ""
    except metadata.PackageNotFoundError:
        raise BackendError("PyTorch is not installed; `pip install torch`") from None
    if re.search(r"^cuda\b.*= None", source, re.MULTILINE):
        raise BackendError("this PyTorch has no CUDA; install a CUDA build of it")
    major = re.search(r"^cuda\b.*= '(\d+)", source, re.MULTILINE)
    check_build("PyTorch", int(major[1]) if major else None, properties)


def check_torch_precision(precision: Precision | None) -> None:
    if precision in QUANTISED:
        raise BackendError("the torch back end has no int8; use tensorrt or onnxruntime")


def version_of(library: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", getattr(library, "__version__", ""))))


def check_build(
    library: str, cuda: int | None, properties: GpuProperties, cuda_12_build: str = ""
) -> None:
    """`cuda` is the major version that the library was built for, where that is known."""
    if cuda is None:
        return
    built = f"{library} is built for CUDA {cuda}"
    older_build = f"install {cuda_12_build or 'its CUDA 12 build'}"
    if cuda >= 13 and properties.compute_capability < _OLDEST_FOR_CUDA_13:
        raise BackendError(f"{built}, which has dropped the {properties.name}; {older_build}")
    if cuda > properties.cuda[0]:
        newest = "{}.{}".format(*properties.cuda)
        raise BackendError(
            f"{built}, and the driver runs up to {newest}; {UPDATE_DRIVER}, or {older_build}"
        )
