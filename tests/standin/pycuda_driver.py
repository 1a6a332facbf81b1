"""pycuda's driver module."""

import sys
from types import ModuleType

from standin.gpu import DriverError, Queue
from standin.gpu import Event as QueueEvent


def install(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda", ModuleType("pycuda"))
    monkeypatch.setitem(sys.modules, "pycuda.driver", pycuda_driver(gpu))


def uninstall(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)


def pycuda_driver(gpu):
    """Names and arguments follow pycuda 2026.1, which cannot be imported without a driver."""

    def get_driver_version():
        return gpu.driver_version

    def init(flags=0):
        if not gpu.count:
            raise DriverError("cuInit failed: no CUDA-capable device is detected")

    class Context:
        def push(self):
            gpu.context_stack.append(self)

        @staticmethod
        def pop():
            gpu.require_context()
            gpu.context_stack.pop()

    class Device:
        def __init__(self, index, /):
            gpu.require(0 <= index < gpu.count, "invalid device ordinal")

        @staticmethod
        def count():
            return gpu.count

        def name(self):
            return "Stand-in"

        def compute_capability(self):
            return gpu.compute_capability

        def retain_primary_context(self):
            if gpu.is_taken:
                raise DriverError("cuDevicePrimaryCtxRetain failed: the device is busy")
            return Context()

    class Stream:
        def __init__(self, flags=0):
            self._queue = Queue(gpu)

        @property
        def handle(self):
            return id(self._queue)

        def synchronize(self):
            self._queue.wait()

        def wait_for_event(self, evt):
            evt._event.hold_up(self._queue)

    class Event:
        def __init__(self, flags=0):
            self._event = QueueEvent(gpu)

        def record(self, stream=None):
            self._event.record(gpu.stream(stream and stream.handle))

        def synchronize(self):
            self._event.wait()

    class DeviceAllocation:
        def __init__(self, address):
            self._address = address

        def __int__(self):
            return self._address

        def __del__(self):
            # As in pycuda, the memory goes with the last reference.
            gpu.drop(self._address)

    def mem_get_info():
        gpu.require_context()
        return gpu.free_memory, 2 * gpu.free_memory

    def mem_alloc(size, /):
        return DeviceAllocation(gpu.allocate(size))

    def pagelocked_empty(shape, dtype, order="C", mem_flags=0):
        return gpu.allocate_pinned(shape, dtype)

    def memcpy_htod_async(dest, src, stream=None):
        gpu.copy_to_device(dest, src, stream and stream.handle)

    def memcpy_dtoh_async(dest, src, stream=None):
        gpu.copy_to_host(dest, src, stream and stream.handle)

    def memcpy_dtod_async(dest, src, size, stream=None):
        gpu.copy_on_device(dest, src, size, stream and stream.handle)

    offered = {name: item for name, item in locals().items() if name != "gpu"}
    module = ModuleType("pycuda.driver")
    vars(module).update(offered, Error=DriverError)
    return module
