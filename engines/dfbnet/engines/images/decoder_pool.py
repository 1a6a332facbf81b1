"""The pool that decodes images. Pillow releases the GIL while it decodes and resizes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import ImageError, shortage
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.source_file import ImageFile

Source = TypeVar("Source")
Value = TypeVar("Value")
# In order. An error takes the place of an image that cannot be read.
Decoded: TypeAlias = list[Prepared | ImageError]

# Images decoded ahead of the chain: enough to fill the deeper batches, in bounded memory.
CHUNK = 256


class BatchFuture(Future[list[Value]]):
    """The results of a batch of images. It can be cancelled until the last image is finished."""

    def __init__(self, unfinished: int) -> None:
        super().__init__()
        # Threads can share it, as `next` is atomic where `-=` is not.
        self._countdown = reversed(range(unfinished))

    def count_down(self, results: list[Value]) -> None:
        """Call it as each image finishes. The last call sets the result."""
        if not next(self._countdown):
            try:
                self.set_result(results)
            except InvalidStateError:
                return  # It was cancelled, or has failed.

    def fail(self, error: Exception) -> None:
        """For an error that is no one image's fault."""
        with suppress(InvalidStateError):
            self.set_exception(shortage(error) or error)


class DecoderPool(ThreadPoolExecutor):
    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads or usable_cores(), "dfbnet-decode")
        # The batches that have a turn in the queue. None has two.
        self._waiting: set[BatchFuture[Any]] = set()

    def decode(
        self, decode: Callable[[Source], Value], sources: Sequence[Source]
    ) -> Future[list[Value | ImageError]]:
        """Decodes one image or more. Cancelling the future skips those that have not begun.

        Batches take turns, an image at a time, so a large one does not hold up the others.
        """
        batch: BatchFuture[Value | ImageError] = BatchFuture(len(sources))
        self._waiting.add(batch)
        self.start(batch, self._take_turn, batch, decode, sources, [None] * len(sources), 0)
        return batch

    def start(self, batch: BatchFuture[Any], work: Callable[..., None], *arguments: Any) -> None:
        """After a shutdown, the caller does the work: a chain or a thread may outlast the pool."""
        try:
            self.submit(work, *arguments)
        except RuntimeError as error:
            if shortage(error):
                batch.fail(error)
            else:
                work(*arguments)

    def backlog(self) -> int:
        """The number of batches that wait for a thread."""
        return len(self._waiting)

    def _take_turn(
        self,
        batch: BatchFuture[Any],
        decode: Callable[[Source], object],
        sources: Sequence[Source],
        results: list[Any],
        index: int,
    ) -> None:
        self._waiting.discard(batch)
        if batch.done():
            return
        try:
            if index + 1 < len(sources):
                self._waiting.add(batch)
                self.start(batch, self._take_turn, batch, decode, sources, results, index + 1)
            results[index] = decode(sources[index])
        except ImageError as error:
            results[index] = error.bare()
        except Exception as error:
            batch.fail(error)
        batch.count_down(results)


def decode_files(
    paths: Sequence[ImageFile], preprocessing: Preprocessing
) -> Iterator[list[Pixels | ImageError]]:
    return decode_chunks(partial(to_pixels, preprocessing=preprocessing), paths)


def decode_chunks(
    decode: Callable[[Source], Value], sources: Sequence[Source]
) -> Iterator[list[Value | ImageError]]:
    """Chunk by chunk, on every core."""
    with DecoderPool() as pool:
        for start in range(0, len(sources), CHUNK):
            chunk = pool.decode(decode, sources[start : start + CHUNK])
            try:
                yield chunk.result()
            finally:
                chunk.cancel()
