"""The driver calls of cuda-bindings. Its types, and each call's signature, are the real ones."""

import ctypes
import inspect

import numpy as np
import pytest

from standin import own_kernels
from standin.gpu import DriverError, Event, Queue


def install(gpu, monkeypatch):
    cuda = pytest.importorskip("cuda.bindings.driver")
    for calls in (gpu_calls, memory_calls, graph_calls, kernel_calls):
        for call in calls(gpu, cuda):
            real = inspect.signature(getattr(cuda, call.__name__))
            assert list(real.parameters) == list(inspect.signature(call).parameters)
            monkeypatch.setattr(cuda, call.__name__, call)


def gpu_calls(gpu, cuda):
    success = cuda.CUresult.CUDA_SUCCESS

    def cuDriverGetVersion():
        return success, gpu.driver_version

    def cuInit(Flags):
        return (success if gpu.count else cuda.CUresult.CUDA_ERROR_NO_DEVICE,)

    def cuDeviceGetCount():
        return success, gpu.count

    def cuDeviceGet(ordinal):
        gpu.require(0 <= ordinal < gpu.count, "invalid device ordinal")
        return success, cuda.CUdevice(ordinal)

    def cuDeviceGetName(length, dev):
        return success, b"Stand-in\0".ljust(length, b" ")

    def cuDeviceGetAttribute(attrib, dev):
        part = attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        return success, gpu.compute_capability[("MAJOR", "MINOR").index(part)]

    def cuDevicePrimaryCtxRetain(dev):
        if gpu.is_taken:
            return cuda.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE, None
        return success, cuda.CUcontext(1)

    def cuCtxPushCurrent(ctx):
        gpu.require(type(ctx) is cuda.CUcontext, "not a context")
        gpu.context_stack.append(ctx)
        return (success,)

    def cuCtxPopCurrent():
        gpu.require_context()
        return success, gpu.context_stack.pop()

    return [call for name, call in locals().items() if name.startswith("cu") and call is not cuda]


def memory_calls(gpu, cuda):
    success = cuda.CUresult.CUDA_SUCCESS
    # Unlike pycuda's, nothing here goes with its last reference.
    streams, events, pinned = {}, {}, {}

    def host_bytes(array, size):
        return np.frombuffer((ctypes.c_uint8 * size).from_address(array.ctypes.data), np.uint8)

    def cuMemGetInfo():
        gpu.require_context()
        return success, gpu.free_memory, 2 * gpu.free_memory

    def cuStreamCreate(Flags):
        queue = Queue(gpu)
        streams[id(queue)] = queue
        return success, cuda.CUstream(id(queue))

    def cuStreamDestroy(hStream):
        gpu.require_context()
        gpu.require(streams.pop(int(hStream), None), "not a stream")
        return (success,)

    def waited(wait):
        try:
            wait()
        except DriverError:
            if gpu.has_failed:
                return (cuda.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)
            raise
        return (success,)

    def cuStreamSynchronize(hStream):
        return waited(gpu.stream(int(hStream)).wait)

    def cuEventCreate(Flags):
        event = Event(gpu)
        events[id(event)] = event
        return success, cuda.CUevent(id(event))

    def cuEventDestroy(hEvent):
        gpu.require_context()
        gpu.require(events.pop(int(hEvent), None), "not an event")
        return (success,)

    def cuEventRecord(hEvent, hStream):
        events[int(hEvent)].record(gpu.stream(int(hStream)))
        return (success,)

    def cuEventSynchronize(hEvent):
        return waited(events[int(hEvent)].wait)

    def cuStreamWaitEvent(hStream, hEvent, Flags):
        events[int(hEvent)].hold_up(gpu.stream(int(hStream)))
        return (success,)

    def cuMemAlloc(bytesize):
        return success, cuda.CUdeviceptr(gpu.allocate(bytesize))

    def cuMemFree(dptr):
        gpu.free(int(dptr))
        return (success,)

    def cuDeviceGetDefaultMemPool(dev):
        return success, cuda.CUmemoryPool(1)

    def cuMemPoolGetAttribute(pool, attr):
        return success, cuda.cuuint64_t(0)

    def cuMemPoolSetAttribute(pool, attr, value):
        gpu.require(type(value) is cuda.cuuint64_t, "this attribute is a cuuint64_t")
        return (success,)

    def cuMemHostAlloc(bytesize, Flags):
        array = gpu.allocate_pinned(bytesize, np.uint8)
        pinned[array.ctypes.data] = array
        return success, array.ctypes.data

    def cuMemFreeHost(p):
        gpu.require_context()
        gpu.require(pinned.pop(p, None) is not None, "not pinned memory")
        return (success,)

    def cuMemHostRegister(p, bytesize, Flags):
        gpu.require_context()
        gpu.require(p not in gpu.registered, "this memory is registered already")
        if not gpu.registers_memory:
            return (cuda.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
        gpu.registered[p] = np.ctypeslib.as_array((ctypes.c_uint8 * bytesize).from_address(p))
        return (success,)

    def cuMemHostUnregister(p):
        gpu.require_context()
        # It would crash if the memory were unmapped by now.
        gpu.registered.pop(p).max()
        return (success,)

    def cuMemcpyHtoDAsync(dstDevice, srcHost, ByteCount, hStream):
        gpu.copy_to_device(dstDevice, host_bytes(srcHost, ByteCount), int(hStream))
        return (success,)

    def cuMemcpyDtoHAsync(dstHost, srcDevice, ByteCount, hStream):
        gpu.copy_to_host(host_bytes(dstHost, ByteCount), srcDevice, int(hStream))
        return (success,)

    def cuMemcpyDtoDAsync(dstDevice, srcDevice, ByteCount, hStream):
        gpu.copy_on_device(dstDevice, srcDevice, ByteCount, int(hStream))
        return (success,)

    return [call for name, call in locals().items() if name.startswith("cu") and call is not cuda]


def graph_calls(gpu, cuda):
    success = cuda.CUresult.CUDA_SUCCESS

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
        gpu.require(isinstance(mode, cuda.CUstreamCaptureMode), "not a capture mode")
        gpu.stream(int(hStream)).captured = []
        return (success,)

    def cuStreamEndCapture(hStream):
        queue = gpu.stream(int(hStream))
        work, queue.captured = queue.captured, None
        gpu.require(work is not None, "the stream is not capturing")
        if gpu.breaks_captures:
            return cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
        return keep(cuda.CUgraph, work)

    def cuGraphInstantiate(hGraph, flags):
        return keep(cuda.CUgraphExec, list(find(hGraph, cuda.CUgraph)))

    def cuGraphLaunch(hGraphExec, hStream):
        gpu.graph_launches += 1
        for work in find(hGraphExec, cuda.CUgraphExec):
            gpu.stream(int(hStream)).enqueue(work)
        return (success,)

    def cuGraphDestroy(hGraph):
        find(hGraph, cuda.CUgraph)
        del gpu.graphs[int(hGraph)]
        return (success,)

    def cuGraphExecDestroy(hGraphExec):
        find(hGraphExec, cuda.CUgraphExec)
        del gpu.graphs[int(hGraphExec)]
        return (success,)

    return [call for name, call in locals().items() if name.startswith("cu") and call is not cuda]


def kernel_calls(gpu, cuda):
    success, functions = cuda.CUresult.CUDA_SUCCESS, {}
    gpu.loads_kernels = True

    def cuModuleLoadData(image):
        gpu.require_context()
        gpu.require(image.startswith(b"\x7fELF"), "not machine code")
        if not (gpu.loads_kernels and own_kernels.library()):
            return cuda.CUresult.CUDA_ERROR_INVALID_IMAGE, None
        handle = len(functions) + 1
        functions[handle] = image
        gpu.modules.add(handle)
        return success, cuda.CUmodule(handle)

    def cuModuleUnload(hmod):
        gpu.require_context()
        gpu.modules.remove(int(hmod))
        return (success,)

    def cuModuleGetFunction(hmod, name):
        gpu.require(b".text." + name in functions[int(hmod)], "no such kernel")
        handle = len(functions) + 1
        functions[handle] = int(hmod), name.decode()
        return success, cuda.CUfunction(handle)

    def cuLaunchKernel(
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        module, name = functions[int(f)]
        gpu.require(module in gpu.modules, "the kernel's module was unloaded")
        fits = gridDimX > 0 and 0 < gridDimY < 2**16 and 0 < blockDimX <= 1024
        gpu.require(fits and gridDimZ == blockDimY == blockDimZ == 1, "an invalid grid")
        gpu.kernel_launches.append(name)
        work = own_kernels.bound(name, gridDimX, gridDimY, blockDimX, kernelParams)
        gpu.stream(int(hStream)).enqueue(work)
        return (success,)

    return [call for name, call in locals().items() if name.startswith("cu") and call is not cuda]
