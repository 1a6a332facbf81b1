"""Memory, contexts and streams, with every rule that the real ones enforce, or fail on later."""

import math
import mmap
import threading
import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np

ALIGNMENT = 256
# As a float of either width this is NaN.
POISON = 0xFF
# On both sides of an allocation, so that an overrun lands in no other.
MARGIN = 1 << 16


class DriverError(Exception):
    """What pycuda raises."""


@dataclass
class Launch:
    input_name: str
    rows: np.ndarray


class Gpu:
    def __init__(self):
        # The product catches exceptions, so each broken rule is also kept here.
        self.violations = []
        self.allocations = {}
        self.pinned = weakref.WeakValueDictionary()
        self.streams = weakref.WeakValueDictionary()
        self.graphs, self.modules, self.registered = {}, set(), {}
        self.events = weakref.WeakValueDictionary()
        # A test may change these, to make another GPU or a fault.
        self.count, self.compute_capability, self.driver_version = 1, (8, 9), 13000
        self.free_memory, self.registers_memory = 8 << 30, True
        self.has_failed = self.is_taken = self.breaks_captures = False
        # Kept to the end, so that no address is given out twice.
        self._mappings = {}
        self._thread = threading.local()
        self.forget()

    def forget(self):
        """Clears the records."""
        self.uploaded, self.downloaded, self.copied, self.launches = [], [], [], []
        self.graph_launches = self.waits = 0
        self.kernel_launches, self.decoded = [], []

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise DriverError(rule)

    @property
    def context_stack(self):
        return vars(self._thread).setdefault("contexts", [])

    def require_context(self):
        self.require(self.context_stack, "no context is current on this thread")

    def allocate(self, size):
        self.require_context()
        self.require(size > 0, "an allocation of no bytes")
        # The address is a real one, so that our own kernels can run on it.
        memory = mmap.mmap(-1, size + 2 * MARGIN, mmap.MAP_PRIVATE)
        block = np.frombuffer(memory, np.uint8, size, MARGIN)
        block.fill(POISON)
        self.allocations[address := block.ctypes.data] = block
        self._mappings[address] = memory
        return address

    def free(self, address):
        self.require_context()
        self.drop(address)

    def drop(self, address):
        self.require(self.allocations.pop(address, None) is not None, "freed twice")
        memory = self._mappings[address]
        margins = np.frombuffer(memory[:MARGIN] + memory[-MARGIN:], np.uint8)
        memory.madvise(mmap.MADV_DONTNEED)
        self.require(not margins.any(), "a kernel wrote out of range")

    def bytes_at(self, address, size):
        self.require(type(address) is int and type(size) is int, "addresses and sizes are ints")
        # Copies, here and below, since another thread may allocate meanwhile.
        for base, block in self.allocations.copy().items():
            if base <= address < base + len(block):
                self.require(address + size <= base + len(block), "out of range")
                return block[address - base : address - base + size]
        return self.require(False, "freed or unknown address")

    def tensor_at(self, address, shape, dtype):
        self.require(address % ALIGNMENT == 0, "misaligned tensor")
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self.bytes_at(address, size).view(dtype).reshape(shape)

    def allocate_pinned(self, shape, dtype):
        self.require_context()
        array = np.empty(shape, dtype)
        array.view(np.uint8).fill(POISON)
        self.pinned[id(array)] = array
        return array

    def copy_to_device(self, target, source, stream):
        self.require_pinned(source)
        self.uploaded.append(size := source.nbytes)
        # It may land at any time from now, so what was there is lost at once.
        if any(queue.pending for handle, queue in self.streams.copy().items() if handle != stream):
            self.bytes_at(target, size).fill(POISON)
        self.stream(stream).enqueue(lambda: np.copyto(self.bytes_at(target, size), flat(source)))

    def copy_to_host(self, target, source, stream):
        self.require_pinned(target)
        self.downloaded.append(size := target.nbytes)
        self.stream(stream).enqueue(lambda: np.copyto(flat(target), self.bytes_at(source, size)))

    def copy_on_device(self, target, source, size, stream):
        self.require(abs(target - source) >= size, "overlapping copy")
        self.copied.append(size)
        self.stream(stream).enqueue(
            lambda: np.copyto(self.bytes_at(target, size), self.bytes_at(source, size))
        )

    def require_pinned(self, array):
        blocks = *self.pinned.copy().values(), *self.registered.copy().values()
        pinned = any(np.shares_memory(array, block) for block in blocks)
        self.require(pinned and array.flags.c_contiguous, "an async copy of pageable memory")

    def stream(self, handle):
        self.require(handle in self.streams, "the default stream, or a destroyed one")
        return self.streams[handle]

    def record_launch(self, input_name, rows):
        self.launches.append(Launch(input_name, rows.copy()))

    def leaks(self):
        held = self.allocations, self.pinned, self.streams, self.events, self.graphs, self.modules
        return [*(item for kind in held for item in kind), *self.registered, *self.context_stack]


def flat(array):
    return array.reshape(-1).view(np.uint8)


class Queue:
    """A stream. Nothing runs until it is waited for, the latest that a real one may run it."""

    def __init__(self, gpu):
        gpu.require_context()
        self.gpu = gpu
        self.pending = deque()
        self.captured = None
        self.done = 0
        gpu.streams[id(self)] = self

    def enqueue(self, work):
        self.gpu.require_context()
        (self.pending if self.captured is None else self.captured).append(work)

    def position(self):
        return self.done + len(self.pending)

    def wait(self, position=None):
        self.gpu.require_context()
        self.gpu.require(self.captured is None, "a wait during capture")
        self.gpu.waits += 1
        if self.gpu.has_failed:
            self.done = self.position()
            self.pending.clear()
            raise DriverError("cuStreamSynchronize failed: ILLEGAL_ADDRESS")
        self.run_to(self.position() if position is None else position)

    def run_to(self, position):
        while self.done < position:
            self.done += 1
            self.pending.popleft()()


class Event:
    def __init__(self, gpu):
        gpu.require_context()
        self.gpu, self.place = gpu, None
        gpu.events[id(self)] = self

    def record(self, queue):
        self.gpu.require_context()
        self.place = queue, queue.position()

    def wait(self):
        self.gpu.require(self.place, "an event that was never recorded")
        self.place[0].wait(self.place[1])

    def hold_up(self, queue):
        self.gpu.require(self.place, "an event that was never recorded")
        other, position = self.place
        queue.enqueue(lambda: other.run_to(position))
