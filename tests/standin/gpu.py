"""Memory, contexts and streams, with every rule that the real ones enforce, or punish later."""

import math
import threading
import weakref
from dataclasses import dataclass

import numpy as np

ALIGNMENT = 256
# As a float of either width this is NaN.
POISON = 0xFF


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
        self.graphs = {}
        # A test may change these, to make another card or a fault.
        self.count, self.compute_capability, self.driver_version = 1, (8, 9), 13000
        self.free_memory, self.polls_per_step = 8 << 30, 2
        self.has_failed = self.is_taken = self.spoils_captures = False
        self._next_address = 1 << 40
        self._thread = threading.local()
        self.forget()

    def forget(self):
        """Starts the records afresh."""
        self.uploaded, self.downloaded, self.copied, self.launches = [], [], [], []
        self.graph_launches = self.waits = 0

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
        address = self._next_address
        # The gap keeps an overrun from landing in the next allocation.
        self._next_address += (size // ALIGNMENT + 4096) * ALIGNMENT
        self.allocations[address] = np.full(size, POISON, np.uint8)
        return address

    def free(self, address):
        self.require_context()
        self.require(self.allocations.pop(address, None) is not None, "freed twice")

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
        # It may land at any time from now, so what lay there is lost at once.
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
        pinned = any(np.shares_memory(array, block) for block in self.pinned.copy().values())
        self.require(pinned and array.flags.c_contiguous, "an async copy of pageable memory")

    def stream(self, handle):
        self.require(handle in self.streams, "the default stream, or a destroyed one")
        return self.streams[handle]

    def record_launch(self, input_name, rows):
        self.launches.append(Launch(input_name, rows.copy()))

    def leaks(self):
        return [*self.allocations, *self.pinned, *self.streams, *self.graphs, *self.context_stack]


def flat(array):
    return array.reshape(-1).view(np.uint8)


class Queue:
    """A stream. Nothing runs until it is waited for, the latest that a real one may run it."""

    def __init__(self, gpu):
        gpu.require_context()
        self.gpu = gpu
        self.pending = []
        self.captured = None
        self.polls = 0
        gpu.streams[id(self)] = self

    def enqueue(self, work):
        self.gpu.require_context()
        (self.pending if self.captured is None else self.captured).append(work)

    def is_idle(self):
        """Busy until it has been asked `gpu.polls_per_step` times."""
        self.gpu.require_context()
        self.polls += 1
        if self.polls > self.gpu.polls_per_step:
            self.wait()
        return not self.pending

    def wait(self):
        self.gpu.require_context()
        self.gpu.require(self.captured is None, "a wait during capture")
        self.gpu.waits += 1
        pending, self.pending, self.polls = self.pending, [], 0
        if self.gpu.has_failed:
            raise DriverError("cuStreamSynchronize failed: ILLEGAL_ADDRESS")
        for work in pending:
            work()
