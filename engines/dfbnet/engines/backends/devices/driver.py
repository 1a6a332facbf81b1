"""The CUDA driver calls that the device layer makes. cuda-bindings or pycuda serves them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# CU_STREAM_NON_BLOCKING: no hidden waits on the default stream, which would also break a capture.
NON_BLOCKING = 1


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    compute_capability: tuple[int, int]
    # The newest CUDA that its driver runs.
    cuda: tuple[int, int]

    @property
    def architecture(self) -> str:
        return "sm{}{}".format(*self.compute_capability)


class Driver(Protocol):
    """Streams and device memory are named by plain integers. A failed call raises `error`."""

    library: str
    error: type[Exception]

    def version(self) -> int:
        """As CUDA writes it: 13020 for 13.2. It needs no `init`."""

    def init(self) -> None: ...

    def card_count(self) -> int: ...

    def card_name(self, index: int) -> str: ...

    def compute_capability(self, index: int) -> tuple[int, int]: ...

    def push_context(self, index: int) -> None:
        """The card's primary context, which TensorRT, ONNX Runtime and PyTorch use too."""

    def pop_context(self) -> None: ...

    def free_memory(self) -> int: ...

    def create_stream(self) -> int: ...

    def synchronize(self, stream: int) -> None: ...

    def is_idle(self, stream: int) -> bool: ...

    def allocate(self, size: int) -> int:
        """Aligned to the 256 bytes that TensorRT asks for."""

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]: ...

    def copy_to_device(self, target: int, source: NDArray[np.generic], stream: int) -> None:
        """Like the other copies, it is only queued. The array must be pinned."""

    def copy_to_host(self, target: NDArray[np.generic], source: int, stream: int) -> None: ...

    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None: ...

    def release(self) -> None:
        """Frees every stream and allocation that this object made."""
