"""Images to pixels, on several threads. Pillow releases the GIL while it decodes and resizes."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar, cast

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import ImageError, shortage
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.source_file import ImageFile

Source = TypeVar("Source")
# In order. An error takes the place of an image that cannot be read.
Decoded: TypeAlias = list[Prepared | ImageError]

# Images decoded ahead of the chain: enough to fill the deeper batches, in bounded memory.
CHUNK = 256


def countdown(count: int) -> Iterator[int]:
    """Ends at 0. Several threads may share it, as `next` is atomic where `-=` is not."""
    return reversed(range(count))


class DecodeBatch(Generic[Source]):
    """Images that one caller waits for together."""

    def __init__(
        self,
        sources: Sequence[Source],
        decode: Callable[[Source], Prepared],
        on_done: Callable[[Decoded | Exception], None],
    ) -> None:
        """`on_done` gets the images, or a fault that is no image's own, on a decoder's thread."""
        self.sources = sources
        # Set from any thread, to skip the images that are not begun.
        self.cancelled = False
        self._decode = decode
        self._on_done = on_done
        self._decoded: list[Any] = [None] * len(sources)
        self._unfinished = countdown(len(sources))

    def decode(self, index: int) -> None:
        try:
            self._decoded[index] = self._decode(self.sources[index])
        except ImageError as error:
            self._decoded[index] = error.bare()
        except Exception as error:
            self.cancelled = True
            self._on_done(shortage(error) or error)
            return
        if not next(self._unfinished):
            self._on_done(self._decoded)


class DecoderPool:
    """Batches take turns, an image at a time, so a large one does not hold up the others.

    Not a `ThreadPoolExecutor`, whose futures are a cost that shows for a small image.
    """

    def __init__(self, threads: int) -> None:
        self._turns = SimpleQueue[tuple[DecodeBatch[Any], int] | None]()
        self._threads = [
            threading.Thread(target=self._work, name="dfbnet-decode", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, batch: DecodeBatch[Any]) -> None:
        """It must have an image."""
        self._turns.put((batch, 0))

    def backlog(self) -> int:
        """The batches that wait for a thread."""
        return self._turns.qsize()

    def close(self) -> None:
        """Batches that are under way are left unfinished."""
        for _ in self._threads:
            self._turns.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while turn := self._turns.get():
            batch, index = turn
            if not batch.cancelled:
                if index + 1 < len(batch.sources):
                    self._turns.put((batch, index + 1))
                batch.decode(index)
            # Else an idle thread would keep its last batch in memory.
            del turn, batch


def decode_files(
    paths: Sequence[ImageFile], preprocessing: Preprocessing
) -> Iterator[list[Pixels | ImageError]]:
    """Chunk by chunk, on every core."""
    decode = partial(to_pixels, preprocessing=preprocessing)
    done = SimpleQueue[Decoded | Exception]()
    with closing(DecoderPool(usable_cores())) as pool:
        for start in range(0, len(paths), CHUNK):
            pool.submit(DecodeBatch(paths[start : start + CHUNK], decode, done.put))
            if isinstance(decoded := done.get(), Exception):
                raise decoded
            yield cast(list[Pixels | ImageError], decoded)
