"""The interfaces below the chain: a device's memory, the back end, and the JPEG decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from dfbnet.engines.bundle.manifest import Graph, TensorSpec
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.task import Scores

# Starts one graph, at one batch size, on fixed buffers. It may return before the work is done.
Launch: TypeAlias = Callable[[], None]
# Pairs of a row to write and a row to read. No row is both.
Moves: TypeAlias = Sequence[tuple[int, int]]


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """Space for some rows, at an address that never changes. Its device owns it."""

    spec: TensorSpec
    rows: int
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


class Lane(Protocol):
    """Carries one launch's pixels to the device and its scores back, and then the next one's."""

    def upload(self, rows: Sequence[Pixels], overlap: bool) -> None:
        """To the front of the first segment's input. With `overlap`, earlier work still runs.

        The device may read `rows` at any time until `wait` returns.
        """

    def download(self, count: int) -> None:
        """Queues the copy of the scores to the host."""

    def mark(self) -> None:
        """Call it before queuing other work, so that `wait` waits only for this lane's."""

    def wait(self) -> Scores:
        """The result is valid until the lane is used again."""


class Device(Protocol):
    """Memory, and an ordered queue of work. A thread enters the device before it uses it."""

    name: str
    gpu: int | None

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def clock(self) -> float:
        """In seconds, for timing the calling thread's work on this device."""

    def buckets(self, max_batch: int, largest: int) -> Sequence[int]:
        """The batch sizes to launch with, ascending. A batch is padded up to the next.

        `largest` is `max_batch` times a power of two.
        """

    def allocate(self, spec: TensorSpec, rows: int) -> Buffer: ...

    def lanes(self, pixels: Buffer, scores: Buffer) -> Sequence[Lane]:
        """One for each launch that may be in flight."""

    def record(self, launch: Launch, name: str) -> Launch:
        """The same work, in the form that is quickest to start again and again."""

    def move_rows(self, target: Buffer, source: Buffer, moves: Moves) -> None: ...

    def close(self) -> None: ...


class Backend(Protocol):
    """Made as `Backend(bundle, graphs, device)`, with the device entered."""

    def prepare(self, binding: Binding, batch: int) -> Launch:
        """Does everything that need not be done again for each launch."""


@dataclass(frozen=True, slots=True)
class DeviceImage:
    """Pixels that were decoded on the device, and wait there for the first segment."""

    buffer: Buffer
    row: int
    # Gives a row back to the decoder. Any thread may call it.
    release: Callable[[int], None]

    def free(self) -> None:
        self.release(self.row)


class JpegDecoder(Protocol):
    """Any threads may call it."""

    # The library and its version, for a certificate.
    name: str
    # The most files that one call takes.
    batch_size: int
    # Counts of files, since the decoder passed its probes.
    decoded: int
    declined: int

    def decode(self, jpegs: Sequence[Jpeg]) -> list[DeviceImage | None]:
        """None for a file that it declines. It blocks until earlier images have freed space."""
