"""pycuda's driver module, and the graph calls of cuda-bindings."""

import inspect
import sys
from types import ModuleType

import numpy as np
import pytest

from standin.gpu import POISON, DriverError, Queue


def install(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda", ModuleType("pycuda"))
    monkeypatch.setitem(sys.modules, "pycuda.driver", pycuda_driver(gpu))
    bindings = pytest.importorskip("cuda.bindings.driver")
    for call in graph_calls(gpu, bindings):
        real = getattr(bindings, call.__name__)
        assert list(inspect.signature(real).parameters) == list(inspect.signature(call).parameters)
        monkeypatch.setattr(bindings, call.__name__, call)


def pycuda_driver(gpu):
    """Names and arguments follow pycuda 2026.1, which cannot be imported without a driver."""

    def init(flags=0):
        pass

    class Context:
        def push(self):
            gpu.context_stack.append(self)

        @staticmethod
        def pop():
            gpu.require_context()
            gpu.context_stack.pop()

    class Device:
        def __init__(self, index, /):
            gpu.require(index == 0, "invalid device ordinal")

        @staticmethod
        def count():
            return 1

        def name(self):
            return "Stand-in"

        def compute_capability(self):
            return (8, 9)

        def retain_primary_context(self):
            return Context()

    class Stream:
        def __init__(self, flags=0):
            self._queue = Queue(gpu)

        @property
        def handle(self):
            return id(self._queue)

        def synchronize(self):
            self._queue.wait()

    class DeviceAllocation:
        def __init__(self, address):
            self._address = address

        def __int__(self):
            return self._address

        def __del__(self):
            # As in pycuda, the memory goes with the last reference.
            gpu.allocations.pop(self._address, None)

        def free(self):
            gpu.free(self._address)

    def mem_alloc(size, /):
        return DeviceAllocation(gpu.allocate(size))

    def pagelocked_empty(shape, dtype, order="C", mem_flags=0):
        gpu.require_context()
        array = np.empty(shape, dtype)
        array.view(np.uint8).fill(POISON)
        gpu.pinned[id(array)] = array
        return array

    def enqueue(stream, work):
        gpu.stream(stream and stream.handle).enqueue(work)

    def memcpy_htod_async(dest, src, stream=None):
        gpu.require_pinned(src)
        gpu.uploaded.append(src.nbytes)
        enqueue(stream, lambda: np.copyto(gpu.bytes_at(dest, src.nbytes), flat(src)))

    def memcpy_dtoh_async(dest, src, stream=None):
        gpu.require_pinned(dest)
        gpu.downloaded.append(dest.nbytes)
        enqueue(stream, lambda: np.copyto(flat(dest), gpu.bytes_at(src, dest.nbytes)))

    def memcpy_dtod_async(dest, src, size, stream=None):
        gpu.require(abs(dest - src) >= size, "overlapping copy")
        gpu.copied.append(size)
        enqueue(stream, lambda: np.copyto(gpu.bytes_at(dest, size), gpu.bytes_at(src, size)))

    module = ModuleType("pycuda.driver")
    module.Error = DriverError
    for item in (
        *(init, Context, Device, Stream, DeviceAllocation, mem_alloc, pagelocked_empty),
        *(memcpy_htod_async, memcpy_dtoh_async, memcpy_dtod_async),
    ):
        setattr(module, item.__name__, item)
    return module


def flat(array):
    return array.reshape(-1).view(np.uint8)


def graph_calls(gpu, bindings):
    success = bindings.CUresult.CUDA_SUCCESS

    def keep(kind, work):
        handle = max(gpu.graphs, default=0) + 1
        gpu.graphs[handle] = work
        return success, kind(handle)

    def find(handle, kind):
        gpu.require_context()
        gpu.require(type(handle) is kind and int(handle) in gpu.graphs, f"not a {kind.__name__}")
        return gpu.graphs[int(handle)]

    def cuStreamBeginCapture(hStream, mode):
        gpu.require_context()
        gpu.require(isinstance(mode, bindings.CUstreamCaptureMode), "not a capture mode")
        gpu.stream(int(hStream)).captured = []
        return (success,)

    def cuStreamEndCapture(hStream):
        queue = gpu.stream(int(hStream))
        work, queue.captured = queue.captured, None
        gpu.require(work is not None, "the stream is not capturing")
        return keep(bindings.CUgraph, work)

    def cuGraphInstantiate(hGraph, flags):
        return keep(bindings.CUgraphExec, list(find(hGraph, bindings.CUgraph)))

    def cuGraphLaunch(hGraphExec, hStream):
        gpu.graph_launches += 1
        for work in find(hGraphExec, bindings.CUgraphExec):
            gpu.stream(int(hStream)).enqueue(work)
        return (success,)

    def cuGraphDestroy(hGraph):
        find(hGraph, bindings.CUgraph)
        del gpu.graphs[int(hGraph)]
        return (success,)

    def cuGraphExecDestroy(hGraphExec):
        find(hGraphExec, bindings.CUgraphExec)
        del gpu.graphs[int(hGraphExec)]
        return (success,)

    return (
        *(cuStreamBeginCapture, cuStreamEndCapture, cuGraphInstantiate),
        *(cuGraphLaunch, cuGraphDestroy, cuGraphExecDestroy),
    )
