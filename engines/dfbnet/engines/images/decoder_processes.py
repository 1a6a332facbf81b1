"""Files to pixels, in processes. Threads level off at a few thousand images a second, on the GIL.

Pixels come back through shared memory, as a pipe would cost a tenth of the decoding.
"""

import itertools
import math
import mmap
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from multiprocessing.connection import Connection
from queue import PriorityQueue
from typing import TypeAlias

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.child_process import LINK_ERRORS, ChildProcess
from dfbnet.engines.errors import DfbnetError, ImageError, shortage
from dfbnet.engines.images.decoder_pool import Decoded
from dfbnet.engines.images.jpeg import Jpeg, prepare
from dfbnet.engines.images.pixel_memory import PixelMemory
from dfbnet.engines.images.pixels import ImageSource, Pixels, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.images.shared_files import PagePool, SharedFile, grow
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.storage import REQUESTS_AT_ONCE

# Images that go to a decoder together.
GROUP = 32
HAS_SHARED_MEMORY = hasattr(os, "memfd_create")

Undecoded: TypeAlias = ImageSource | SharedFile
# By position in the group: the images that have no pixels in the slot.
_Others: TypeAlias = dict[int, ImageError | Jpeg]
# By position in the group: the CRC of each local `SourceFile` that was read.
Crcs: TypeAlias = dict[int, int]
# Or one fault that is no image's own.
_Reply: TypeAlias = tuple[_Others, Crcs] | Exception
_OnDone: TypeAlias = Callable[[Decoded | Exception], None]
_Request: TypeAlias = tuple[Sequence[Undecoded], int, bool, Crcs, _OnDone]


def memory_file(size: int) -> int:
    """It has no name, so no kill can leave it behind, and it takes no room in /dev/shm.

    Only the pages that are written take memory.
    """
    descriptor = os.memfd_create("dfbnet")
    os.ftruncate(descriptor, size)
    return descriptor


class _Slots:
    """Each has room for one group's pixels."""

    def __init__(self, descriptor: int, shape: tuple[int, ...]) -> None:
        self.descriptor, self._shape = descriptor, (GROUP, *shape)
        pages = -(-math.prod(self._shape) // mmap.ALLOCATIONGRANULARITY)
        self.slot_bytes = pages * mmap.ALLOCATIONGRANULARITY
        self.pixels = cache(self._map)

    def _map(self, slot: int) -> Pixels:
        memory = PixelMemory(self.descriptor, self.slot_bytes, offset=slot * self.slot_bytes)
        return memory.array(self._shape)


class DecoderProcesses:
    """Each starts with its first group, and ends with this process, however that ends."""

    def __init__(self, count: int, preprocessing: Preprocessing, resizing: Resizing) -> None:
        self._settings = preprocessing, resizing
        self._slots = _Slots(memory_file(0), preprocessing.shape)
        self._slot_count = 0
        # For files that other processes read for the decoders.
        self.pages = PagePool(memory_file(0))
        # A stack, so that the same few pages are used again and again.
        self._free: list[int] = []
        # Groups for the GPU go first: they take a moment, and it would wait for them.
        self._requests = PriorityQueue[tuple[bool, int, _Request | None]]()
        self._numbers = itertools.count()
        self._running: set[ChildProcess] = set()
        self._closed = False
        self._lock = threading.Lock()
        self._threads = [
            threading.Thread(target=self._work, name="dfbnet-decode", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(
        self, sources: Sequence[Undecoded], to_gpu: bool, on_done: _OnDone, crcs: Crcs | None = None
    ) -> Callable[[], None]:
        """At most `GROUP`. It fills `crcs`. Pixels are valid until the result is called."""
        with self._lock:
            if not self._free:
                grow(self._slots.descriptor, (self._slot_count + 1) * self._slots.slot_bytes)
                self._free.append(self._slot_count)
                self._slot_count += 1
            slot = self._free.pop()
        request = sources, slot, to_gpu, {} if crcs is None else crcs, on_done
        self._requests.put((not to_gpu, next(self._numbers), request))
        return partial(self._free.append, slot)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for decoder in self._running:
                decoder.kill()
        for _ in self._threads:
            self._requests.put((True, next(self._numbers), None))
        for thread in self._threads:
            thread.join()
        self._slots.pixels.cache_clear()
        os.close(self._slots.descriptor)
        os.close(self.pages.descriptor)

    def _work(self) -> None:
        decoder: ChildProcess | None = None

        def ask(sources: Sequence[Undecoded], slot: int, first: int, to_gpu: bool) -> _Others:
            nonlocal decoder
            decoder = decoder or self._start()
            try:
                decoder.link.send((sources, slot, first, to_gpu))
                reply: _Reply = decoder.link.recv()
            except LINK_ERRORS:
                status, decoder = self._stop(decoder), None
                if len(sources) == 1:
                    return {first: ImageError(f"the decoder died on it, with status {status}")}
                # One at a time, so that only the image that kills a decoder is lost.
                replies = (ask([item], slot, row, to_gpu) for row, item in enumerate(sources))
                return {row: item for others in replies for row, item in others.items()}
            if isinstance(reply, Exception):
                raise reply
            crcs.update(reply[1])
            return reply[0]

        while request := self._requests.get()[-1]:
            sources, slot, to_gpu, crcs, on_done = request
            try:
                others, pixels = ask(sources, slot, 0, to_gpu), self._slots.pixels(slot)
            except Exception as error:
                on_done(shortage(error) or error)
            else:
                on_done([others.get(row) or pixels[row] for row in range(len(sources))])
                del others
            del request, sources
        if decoder:
            self._stop(decoder)

    def _start(self) -> ChildProcess:
        with self._lock:
            if self._closed:
                raise DfbnetError("the decoders are closed")
            decoder = ChildProcess(_serve, self._slots.descriptor, self.pages.descriptor)
            self._running.add(decoder)
        try:
            decoder.link.send(self._settings)
            decoder.link.recv()
        except LINK_ERRORS:
            raise DfbnetError(f"a decoder did not start: status {self._stop(decoder)}") from None
        return decoder

    def _stop(self, decoder: ChildProcess) -> int:
        with self._lock:
            self._running.remove(decoder)
        return decoder.stop()


def _serve(link: Connection, slots_descriptor: int, _pages_descriptor: int) -> None:
    """A `SharedFile` is read from the pages as it is received."""
    readers = ThreadPoolExecutor(REQUESTS_AT_ONCE)

    def decode(sources: Sequence[ImageSource], pixels: Pixels, first: int, to_gpu: bool) -> _Reply:
        others: _Others = {}
        crcs: Crcs = {}
        begun = [
            readers.submit(item.read_bytes)
            if isinstance(item, SourceFile) and item.needs_fetching
            else item
            for item in sources
        ]
        for row, item in enumerate(begun, first):
            try:
                source = item.result() if isinstance(item, Future) else item
                if isinstance(source, SourceFile):
                    crcs[row] = zlib.crc32(source := source.read_bytes())
                if isinstance(image := prepare(source, preprocessing, on_cpu, to_gpu), Jpeg):
                    others[row] = image
                else:
                    pixels[row] = image
            except ImageError as error:
                others[row] = error.bare()
            except Exception as error:
                return shortage(error) or DfbnetError(f"a decoder failed: {error}")
        return others, crcs

    preprocessing, resizing = link.recv()
    on_cpu = partial(to_pixels, preprocessing=preprocessing, resize=RESIZERS[resizing])
    slots = _Slots(slots_descriptor, preprocessing.shape)
    link.send(None)
    while True:
        sources, slot, first, to_gpu = link.recv()
        link.send(decode(sources, slots.pixels(slot), first, to_gpu))
