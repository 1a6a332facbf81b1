"""The two seams below the chain: where rows live, and what executes a graph on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from numpy.typing import NDArray

from dfbnet.engines.bundle.manifest import Graph, TensorSpec
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.task import Scores

# Starts one graph, at one batch size, on fixed buffers. It may return before the work is done.
Launch: TypeAlias = Callable[[], None]


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """Room for a batch of rows, at an address that never changes. Its device owns it."""

    spec: TensorSpec
    address: int
    row_bytes: int


@dataclass(frozen=True)
class Binding:
    graph: Graph
    input: Buffer
    features: Buffer | None
    scores: Buffer

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.scores,) if self.features is None else (self.features, self.scores)


class Device(Protocol):
    """Memory, and an ordered queue of work. A thread enters the device before it uses it."""

    name: str
    gpu: int | None
    # The host's side of each buffer that has one.
    arrays: dict[Buffer, NDArray[Any]]

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def clock(self) -> float:
        """In seconds, for timing the calling thread's work on this device."""

    def buckets(self, max_batch: int) -> Sequence[int]:
        """The batch sizes to launch with, ascending. A batch is padded up to the next."""

    def allocate(self, spec: TensorSpec, rows: int, host_visible: bool = False) -> Buffer:
        """Only a `host_visible` buffer can be uploaded to, or downloaded."""

    def record(self, launch: Launch, name: str) -> Launch:
        """The same work, in the form that is quickest to start again and again."""

    def upload(self, buffer: Buffer, rows: Sequence[Pixels], first_row: int) -> None: ...

    def download(self, buffer: Buffer, count: int) -> Scores:
        """Waits for all queued work. The result is valid until the next launch."""

    def copy_rows(
        self, target: Buffer, to_row: int, source: Buffer, from_row: int, count: int
    ) -> None:
        """The two ranges must not overlap."""

    def close(self) -> None: ...


@runtime_checkable
class AsyncDevice(Device, Protocol):
    """A device that works while the host does."""

    def is_idle(self) -> bool: ...

    def upload_aside(self, buffer: Buffer, rows: Sequence[Pixels], first_row: int) -> None:
        """It does not wait for the work that is queued, nor does later work wait for it."""

    def await_uploads_aside(self) -> None: ...


class Backend(Protocol):
    """Made as `Backend(bundle, graphs, device)`, with the device entered."""

    def prepare(self, binding: Binding, batch: int) -> Launch:
        """Does everything that need not be done again for each launch."""
