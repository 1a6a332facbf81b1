"""Finding a TensorRT that works with the GPU: `tensorrt`, or else `tensorrt_rtx`."""

import functools
import importlib
import logging
from importlib import metadata
from typing import Any

from dfbnet.engines.backends.devices.driver import GpuProperties
from dfbnet.engines.backends.libraries import check_build, version_of
from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.errors import BackendError

log = logging.getLogger(__name__)

# 10.0 cannot say how much activation memory an engine needs.
_OLDEST = (10, 1)
TURING = (7, 5)


class NotInstalledError(BackendError):
    """TensorRT is absent, which is normal, unlike one that is installed and does not work."""


def import_tensorrt(properties: GpuProperties, precision: Precision | None = None) -> Any:
    faults = []
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            return _import(name, properties, precision)
        except NotInstalledError:
            continue
        except BackendError as error:
            faults.append(str(error))
    if faults:
        raise BackendError(". ".join(faults))
    raise NotInstalledError("TensorRT is not installed; `pip install tensorrt`, or tensorrt-rtx")


def is_rtx(trt: Any) -> bool:
    return bool(trt.__name__ == "tensorrt_rtx")


@functools.cache
def trt_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""

    # Its own logger prints to standard output, where it would land in a command's JSON.
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            serious = int(severity) <= int(trt.ILogger.WARNING)
            log.log(logging.WARNING if serious else logging.DEBUG, "TensorRT: %s", message)

    return Logger()


def _import(name: str, properties: GpuProperties, precision: Precision | None) -> Any:
    package = name.replace("_", "-")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise NotInstalledError from None
        raise BackendError(f"{package} does not load ({error}); install it again") from error
    version = version_of(trt)
    if not version:
        # A folder of that name, as an interrupted install leaves one.
        raise BackendError(f"{package} is incomplete; install it again")
    if not is_rtx(trt) and version < _OLDEST:
        raise BackendError(f"tensorrt {trt.__version__} is too old; install 10.1 or later")
    check_build(package, _cuda_of(trt.__name__), properties, cuda_12_build=f"{package}-cu12")
    if is_rtx(trt):
        _check_rtx(trt, properties, precision)
    return trt


def _check_rtx(trt: Any, properties: GpuProperties, precision: Precision | None) -> None:
    if not hasattr(trt.ComputeCapability, properties.architecture.upper()):
        raise BackendError(
            f"TensorRT-RTX does not support the {properties.name}; run `pip install tensorrt`"
        )
    if properties.compute_capability == TURING and precision not in (None, "fp16"):
        raise BackendError(
            f"on the {properties.name}, TensorRT-RTX runs only fp16, not {precision}; "
            "export with --precision fp16, or install tensorrt"
        )


def _cuda_of(package: str) -> int | None:
    """The CUDA version in the name of the package's `-libs` wheel, if pip installed one."""
    found = [n for n in (12, 13) if any(metadata.distributions(name=f"{package}-cu{n}-libs"))]
    return min(found, default=None)
