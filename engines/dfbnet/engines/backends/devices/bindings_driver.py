"""The driver calls through NVIDIA's cuda-bindings, which installs with no compiler."""

import ctypes
import importlib
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.backends.devices.driver import NON_BLOCKING, SLEEPING_EVENT
from dfbnet.engines.errors import BackendError


def import_bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns (status, values...) and does not raise. This returns the first."""
    if result[0]:
        raise BackendError(f"the CUDA driver answered {result[0].name}")
    return result[1] if len(result) > 1 else None


class BindingsDriver:
    library = "cuda-bindings"
    error: type[Exception] = BackendError

    def __init__(self) -> None:
        self._cuda = import_bindings()
        self._contexts: dict[int, Any] = {}
        self._owned = ExitStack()

    def version(self) -> int:
        return int(checked(self._cuda.cuDriverGetVersion()))

    def init(self) -> None:
        checked(self._cuda.cuInit(0))

    def gpu_count(self) -> int:
        return int(checked(self._cuda.cuDeviceGetCount()))

    def gpu_name(self, index: int) -> str:
        padded: bytes = checked(self._cuda.cuDeviceGetName(256, self._handle(index)))
        return padded.partition(b"\0")[0].decode()

    def compute_capability(self, index: int) -> tuple[int, int]:
        names, handle = self._cuda.CUdevice_attribute, self._handle(index)
        major, minor = (
            checked(self._cuda.cuDeviceGetAttribute(attribute, handle))
            for attribute in (
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        return major, minor

    def push_context(self, index: int) -> None:
        if index not in self._contexts:
            # Never released: other libraries may still have their state in it.
            self._contexts[index] = checked(
                self._cuda.cuDevicePrimaryCtxRetain(self._handle(index))
            )
        checked(self._cuda.cuCtxPushCurrent(self._contexts[index]))

    def pop_context(self) -> None:
        checked(self._cuda.cuCtxPopCurrent())

    def free_memory(self) -> int:
        return int(checked(self._cuda.cuMemGetInfo()))

    def create_stream(self) -> int:
        stream = checked(self._cuda.cuStreamCreate(NON_BLOCKING))
        self._owned.callback(self._cuda.cuStreamDestroy, stream)
        return int(stream)

    def synchronize(self, stream: int) -> None:
        checked(self._cuda.cuStreamSynchronize(stream))

    def create_event(self) -> int:
        event = checked(self._cuda.cuEventCreate(SLEEPING_EVENT))
        self._owned.callback(self._cuda.cuEventDestroy, event)
        return int(event)

    def record_event(self, event: int, stream: int) -> None:
        checked(self._cuda.cuEventRecord(event, stream))

    def await_event(self, event: int) -> None:
        checked(self._cuda.cuEventSynchronize(event))

    def queue_wait(self, stream: int, event: int) -> None:
        checked(self._cuda.cuStreamWaitEvent(stream, event, 0))

    def allocate(self, size: int) -> int:
        address = checked(self._cuda.cuMemAlloc(size))
        self._owned.callback(self._cuda.cuMemFree, address)
        return int(address)

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        address = checked(self._cuda.cuMemHostAlloc(size, 0))
        self._owned.callback(self._cuda.cuMemFreeHost, address)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def copy_to_device(self, target: int, source: NDArray[np.generic], stream: int) -> None:
        checked(self._cuda.cuMemcpyHtoDAsync(target, source, source.nbytes, stream))

    def copy_to_host(self, target: NDArray[np.generic], source: int, stream: int) -> None:
        checked(self._cuda.cuMemcpyDtoHAsync(target, source, target.nbytes, stream))

    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None:
        checked(self._cuda.cuMemcpyDtoDAsync(target, source, size, stream))

    def release(self) -> None:
        self._owned.close()

    def _handle(self, index: int) -> Any:
        return checked(self._cuda.cuDeviceGet(index))
