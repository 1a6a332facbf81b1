"""Files' bytes on their way between processes, through shared memory and not a pipe."""

import mmap
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from msgspec import Struct

from dfbnet.engines.errors import writing

PAGE_BYTES = 8 << 20


class Page:
    """A range of the memory file, which is reused only once nothing refers to it."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self.descriptor, self.offset, self.size = descriptor, offset, size


class SharedFile(Struct, gc=False):
    """A file in a page. Sent to a process that inherited the memory file, it arrives as bytes."""

    page: Page
    start: int
    size: int

    def __reduce__(self) -> tuple[Callable[[int, int, int], bytes], tuple[int, int, int]]:
        return os.pread, (self.page.descriptor, self.size, self.page.offset + self.start)

    def read_bytes(self) -> bytes:
        read, arguments = self.__reduce__()
        return read(*arguments)


class PagePool:
    """Pages of a borrowed memory file, which grows to the peak number in use."""

    def __init__(self, descriptor: int, page_bytes: int = PAGE_BYTES) -> None:
        self.descriptor, self._page_bytes = descriptor, page_bytes
        self._end = 0
        # Offsets, by the pages' size. Stacks, so that the same memory is used again and again.
        self._free = defaultdict[int, list[int]](list)
        # A page may be dropped on any thread, even one that holds the lock.
        self._dropped = deque[tuple[int, int]]()
        self._lock = threading.Lock()

    def take(self, least_bytes: int = 1) -> Page:
        size = max(self._page_bytes, 1 << (least_bytes - 1).bit_length())
        with self._lock:
            while self._dropped:
                self._reclaim(*self._dropped.popleft())
            if not self._free[size]:
                self._grow(self._end + size)
                self._free[size].append(self._end)
                self._end += size
            page = Page(self.descriptor, self._free[size].pop(), size)
        weakref.finalize(page, self._dropped.append, (page.offset, size))
        return page

    def _grow(self, size: int) -> None:
        with writing(f"the decoders' shared memory, a file of {size:,} bytes"):
            os.ftruncate(self.descriptor, size)

    def _reclaim(self, offset: int, size: int) -> None:
        # A larger page is rare, so its memory goes back to the system after each use.
        if size > self._page_bytes:
            with mmap.mmap(self.descriptor, size, offset=offset) as memory:
                memory.madvise(mmap.MADV_REMOVE)
        self._free[size].append(offset)


def write_page(descriptor: int, offset: int, files: Iterable[bytes]) -> None:
    """Writes the files back to back. It uses `pwrite`, as all processes share one file position."""
    for file in files:
        left = memoryview(file)
        while left:
            written = os.pwrite(descriptor, left, offset)
            left, offset = left[written:], offset + written
