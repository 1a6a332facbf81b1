"""Bounds the freed memory that large messages leave in the process.

grpcio receives a message in small blocks, on any of its threads, and glibc keeps a heap for each
thread. Each heap would keep the most that it ever held, and their sum far exceeds what is in use.
"""

import psutil

from dfbnet.engines.allocator import release_freed_memory
from dfbnet.server.settings import MIB

# Smaller messages leave too little behind to pay for a look at the process.
_LARGE_BYTES = MIB
_GROWTH_BYTES = 64 * MIB


class HeapTrimmer:
    """Trims only while the process grows, since a steady load would fault the memory in again."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._trimmed_size = 0

    def note_received(self, size: int) -> None:
        if size >= _LARGE_BYTES and self._size() > self._trimmed_size + _GROWTH_BYTES:
            release_freed_memory()
            self._trimmed_size = self._size()

    def _size(self) -> int:
        return int(self._process.memory_info().rss)
