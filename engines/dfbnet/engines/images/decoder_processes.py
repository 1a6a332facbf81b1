"""Files to pixels, in processes. The GIL holds threads to a few thousand images a second.

Pixels come back through shared memory, as a pipe would cost a tenth of the decoding. So do the
JPEG files that are left to a GPU.
In a `ProcessPoolExecutor` or loky, a file that crashes its decoder would fail every pending file.
"""

import math
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

from msgspec.structs import replace

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.child_process import LINK_ERRORS, describe_exit
from dfbnet.engines.errors import DfbnetError, ImageError, shortage
from dfbnet.engines.images.child_pool import ChildPool
from dfbnet.engines.images.decoder_pool import BatchFuture, DecoderPool
from dfbnet.engines.images.file_facts import FileFacts
from dfbnet.engines.images.jpeg import Jpeg, Prepared, prepare
from dfbnet.engines.images.pixel_memory import PixelMemory
from dfbnet.engines.images.pixels import ImageSource, Pixels, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.images.shared_files import Page, PagePool, SharedFile, write_page
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.storage import REQUESTS_AT_ONCE

# Images that go to a decoder together.
GROUP = 32
# The usual page for the JPEG files of one group, and the largest. The pipe takes any beyond it.
_RETURN_BYTES, _MOST_RETURN_BYTES = 32 << 20, 128 << 20
HAS_SHARED_MEMORY = hasattr(os, "memfd_create")

Undecoded: TypeAlias = ImageSource | SharedFile
# By position in the group: the images that have no pixels in the slot.
_Others: TypeAlias = dict[int, ImageError | Jpeg]
# An exception is no one image's fault.
_Reply: TypeAlias = tuple[_Others, FileFacts] | Exception


def memory_file(size: int) -> int:
    """An anonymous file, which no kill can leave behind, and which takes no space in /dev/shm.

    Only the pages that are written take memory.
    """
    descriptor = os.memfd_create("dfbnet")
    os.ftruncate(descriptor, size)
    return descriptor


def size_of(source: Undecoded) -> int | None:
    """In bytes, if that is known without reading the file."""
    if isinstance(source, SharedFile | SourceFile):
        return source.size
    return len(source) if isinstance(source, bytes) else None


class GroupSlots:
    """Each slot holds one group's pixels."""

    def __init__(self, descriptor: int, shape: tuple[int, ...]) -> None:
        self.descriptor, self._shape = descriptor, (GROUP, *shape)
        pages = -(-math.prod(self._shape) // mmap.ALLOCATIONGRANULARITY)
        self.slot_bytes = pages * mmap.ALLOCATIONGRANULARITY
        self.pixels = cache(self._map)

    def _map(self, slot: int) -> Pixels:
        memory = PixelMemory(self.descriptor, self.slot_bytes, offset=slot * self.slot_bytes)
        return memory.array(self._shape)


class DecodingGroup(BatchFuture[Prepared | ImageError]):
    """Its pixels lie in a slot of shared memory, which is reused once this future is dropped."""

    def __init__(self, page: Page) -> None:
        super().__init__(1)
        self.page = page


class DecoderProcesses:
    """A `DecoderPool` whose threads each hand a group of files to a child process."""

    def __init__(self, count: int, preprocessing: Preprocessing, resizing: Resizing) -> None:
        self._slots = GroupSlots(memory_file(0), preprocessing.shape)
        self._slot_pages = PagePool(self._slots.descriptor, self._slots.slot_bytes)
        # For files that other processes read for the decoders.
        self.pages = PagePool(memory_file(0))
        self._return_pages = PagePool(memory_file(0), _RETURN_BYTES)
        # A group for the GPU takes a moment, and must not wait a second behind one for the CPU.
        self._threads, self._threads_for_gpu = DecoderPool(count), DecoderPool(count)
        self._children = ChildPool(
            _serve,
            self._slots.descriptor,
            self.pages.descriptor,
            self._return_pages.descriptor,
            arguments=(preprocessing, resizing),
        )

    def decode(self, sources: Sequence[Undecoded], to_gpu: bool, facts: FileFacts) -> DecodingGroup:
        """At most `GROUP` files. It fills in `facts`."""
        group = DecodingGroup(self._slot_pages.take())
        threads = self._threads_for_gpu if to_gpu else self._threads
        threads.start(group, self._decode, group, sources, to_gpu, facts)
        return group

    def close(self) -> None:
        self._children.close()
        self._threads.shutdown()
        self._threads_for_gpu.shutdown()
        self._slots.pixels.cache_clear()
        for memory in (self._slots, self.pages, self._return_pages):
            os.close(memory.descriptor)

    def _decode(
        self, group: DecodingGroup, sources: Sequence[Undecoded], to_gpu: bool, facts: FileFacts
    ) -> None:
        if group.done():
            return
        slot = group.page.offset // self._slots.slot_bytes
        try:
            others = self._ask(sources, slot, 0, to_gpu, facts)
            pixels = self._slots.pixels(slot)
        except Exception as error:
            group.fail(error)
        else:
            group.count_down([others.get(row) or pixels[row] for row in range(len(sources))])

    def _page_for(self, sources: Sequence[Undecoded]) -> Page:
        known = sum(size_of(source) or 0 for source in sources)
        return self._return_pages.take(min(known, _MOST_RETURN_BYTES))

    def _ask(
        self, sources: Sequence[Undecoded], slot: int, first: int, to_gpu: bool, facts: FileFacts
    ) -> _Others:
        """Has a child write the pixels into the slot, from row `first` on."""
        for_jpegs = self._page_for(sources) if to_gpu else None
        child, is_starting = self._children.take()
        reply: _Reply | None = None
        try:
            if is_starting:
                child.link.recv()
                is_starting = False
            child.link.send((sources, slot, first, for_jpegs))
            reply = child.link.recv()
        except Exception as error:
            # A child that is still alive would give this reply to the next group.
            ending = describe_exit(child.stop())
            if not isinstance(error, LINK_ERRORS):
                raise
        finally:
            self._children.release(child)
        if isinstance(reply, Exception):
            raise reply
        if reply:
            facts.update(reply[1])
            return reply[0]
        if is_starting:
            raise DfbnetError(f"a decoder did not start: its process {ending}")
        if len(sources) == 1:
            return {first: ImageError(f"the decoder died on it: its process {ending}")}
        # One at a time, so that only the image that kills a decoder is lost.
        retries = (self._ask([item], slot, row, to_gpu, facts) for row, item in enumerate(sources))
        return {row: item for others in retries for row, item in others.items()}


def _serve(
    link: Connection,
    preprocessing: Preprocessing,
    resizing: Resizing,
    slots_descriptor: int,
    *_pages_descriptors: int,
) -> None:
    """A `SharedFile` is read from the pages as it is received."""
    readers = ThreadPoolExecutor(REQUESTS_AT_ONCE)

    def decode(
        sources: Sequence[ImageSource], pixels: Pixels, first: int, for_jpegs: Page | None
    ) -> _Reply:
        others: _Others = {}
        facts, used = FileFacts(), 0
        prepare_one = partial(
            prepare, preprocessing=preprocessing, decode=on_cpu, to_gpu=for_jpegs is not None
        )
        fetching = [
            readers.submit(item.read_bytes)
            if isinstance(item, SourceFile) and item.needs_fetching
            else item
            for item in sources
        ]
        for row, item in enumerate(fetching, first):
            try:
                source = item.result() if isinstance(item, Future) else item
                image = facts.prepare(row, source, prepare_one)
                if not isinstance(image, Jpeg):
                    pixels[row] = image
                elif for_jpegs and used + len(image.content) <= for_jpegs.size:
                    others[row] = _in_page(image, for_jpegs, used)
                    used += len(image.content)
                else:
                    others[row] = image
            except ImageError as error:
                others[row] = error.bare()
            except Exception as error:
                return shortage(error) or DfbnetError(f"a decoder failed: {error}")
        return others, facts

    on_cpu = partial(to_pixels, preprocessing=preprocessing, resize=RESIZERS[resizing])
    slots = GroupSlots(slots_descriptor, preprocessing.shape)
    # So that a failure to start is not blamed on an image.
    link.send(None)
    while True:
        sources, slot, first, for_jpegs = link.recv()
        link.send(decode(sources, slots.pixels(slot), first, for_jpegs))


def _in_page(jpeg: Jpeg, page: Page, start: int) -> Jpeg:
    """Only for sending. Its content is bytes again when it is received."""
    write_page(page.descriptor, page.offset + start, [jpeg.content])
    content: Any = SharedFile(page, start, len(jpeg.content))
    return replace(jpeg, content=content)
