"""The CUDA driver calls that the device layer makes. cuda-bindings or pycuda serves them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# CU_STREAM_NON_BLOCKING: no hidden waits on the default stream, which would also break a capture.
NON_BLOCKING = 1
# CU_EVENT_BLOCKING_SYNC and CU_EVENT_DISABLE_TIMING: a thread that waits for it does not spin.
SLEEPING_EVENT = 1 | 2


@dataclass(frozen=True)
class GpuProperties:
    index: int
    name: str
    compute_capability: tuple[int, int]
    # The newest CUDA that its driver runs.
    cuda: tuple[int, int]

    @property
    def architecture(self) -> str:
        return "sm{}{}".format(*self.compute_capability)


class Driver(Protocol):
    """Streams, events and device memory are plain integers. A failed call raises `error`."""

    library: str
    error: type[Exception]

    def version(self) -> int:
        """As CUDA writes it: 13020 for 13.2. It needs no `init`."""

    def init(self) -> None: ...

    def gpu_count(self) -> int: ...

    def gpu_name(self, index: int) -> str: ...

    def compute_capability(self, index: int) -> tuple[int, int]: ...

    def push_context(self, index: int) -> None:
        """The GPU's primary context, which TensorRT, ONNX Runtime and PyTorch use too."""

    def pop_context(self) -> None: ...

    def free_memory(self) -> int: ...

    def create_stream(self) -> int: ...

    def synchronize(self, stream: int) -> None: ...

    def create_event(self) -> int: ...

    def record_event(self, event: int, stream: int) -> None:
        """The event completes once the work that is already queued is done."""

    def await_event(self, event: int) -> None:
        """The calling thread sleeps until the event completes."""

    def queue_wait(self, stream: int, event: int) -> None:
        """Later work on the stream waits for the event, and the host does not."""

    def allocate(self, size: int) -> int:
        """Aligned to the 256 bytes that TensorRT asks for."""

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]: ...

    def copy_to_device(self, target: int, source: NDArray[np.generic], stream: int) -> None:
        """Like the other copies, it is only queued. The array must be pinned."""

    def copy_to_host(self, target: NDArray[np.generic], source: int, stream: int) -> None: ...

    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None: ...

    def release(self) -> None:
        """Frees every stream, event and allocation that this object made."""
