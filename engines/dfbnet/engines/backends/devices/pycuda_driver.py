"""The driver calls through pycuda."""

import functools
import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.backends.devices.driver import NON_BLOCKING, SLEEPING_EVENT


class PycudaDriver:
    library = "pycuda"

    def __init__(self) -> None:
        self._cuda = importlib.import_module("pycuda.driver")
        self.error: type[Exception] = self._cuda.Error
        # pycuda frees each thing with its last reference.
        self._streams: dict[int, Any] = {}
        self._events: list[Any] = []
        self._allocations: list[Any] = []

    def version(self) -> int:
        return int(self._cuda.get_driver_version())

    def init(self) -> None:
        self._cuda.init()

    def gpu_count(self) -> int:
        return int(self._cuda.Device.count())

    def gpu_name(self, index: int) -> str:
        return str(self._cuda.Device(index).name())

    def compute_capability(self, index: int) -> tuple[int, int]:
        major, minor = self._cuda.Device(index).compute_capability()
        return major, minor

    def push_context(self, index: int) -> None:
        _primary_context(self._cuda, index).push()

    def pop_context(self) -> None:
        self._cuda.Context.pop()

    def free_memory(self) -> int:
        return int(self._cuda.mem_get_info()[0])

    def create_stream(self) -> int:
        stream = self._cuda.Stream(NON_BLOCKING)
        self._streams[stream.handle] = stream
        return int(stream.handle)

    def synchronize(self, stream: int) -> None:
        self._streams[stream].synchronize()

    def create_event(self) -> int:
        self._events.append(self._cuda.Event(SLEEPING_EVENT))
        return len(self._events) - 1

    def record_event(self, event: int, stream: int) -> None:
        self._events[event].record(self._streams[stream])

    def await_event(self, event: int) -> None:
        self._events[event].synchronize()

    def queue_wait(self, stream: int, event: int) -> None:
        self._streams[stream].wait_for_event(self._events[event])

    def allocate(self, size: int) -> int:
        self._allocations.append(allocation := self._cuda.mem_alloc(size))
        return int(allocation)

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        pinned: NDArray[np.uint8] = self._cuda.pagelocked_empty(size, np.uint8)
        return pinned

    def copy_to_device(self, target: int, source: NDArray[np.generic], stream: int) -> None:
        self._cuda.memcpy_htod_async(target, source, self._streams[stream])

    def copy_to_host(self, target: NDArray[np.generic], source: int, stream: int) -> None:
        self._cuda.memcpy_dtoh_async(target, source, self._streams[stream])

    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None:
        self._cuda.memcpy_dtod_async(target, source, size, self._streams[stream])

    def release(self) -> None:
        self._allocations.clear()
        self._events.clear()
        self._streams.clear()


@functools.cache
def _primary_context(cuda: Any, index: int) -> Any:
    """Kept until the process ends: other libraries may still have their state in it."""
    return cuda.Device(index).retain_primary_context()
