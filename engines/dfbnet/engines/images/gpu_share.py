"""Which files go to the GPU's decoder, and which stay with the CPU's cores.

The cores cost nothing more, while decoding on the GPU can take time from the model. So the GPU
gets a file only when the cores are busy, and only while it keeps up itself.
"""

import threading
from collections.abc import Sequence

from dfbnet.engines.images.jpeg import DecodeOn

# The bytes of unanswered files that one GPU may hold, and the least that a file counts as.
_CAPACITY_BYTES, _LEAST_CLAIM = 256 << 20, 128 << 10
# What a file counts as if its size is not known, as for a URL in a list.
_UNKNOWN_CLAIM = 512 << 10
# The CPU decodes a smaller file in about the time that handing it over takes.
_SMALLEST_FILE = 16 << 10


class GpuShare:
    """Threads may share it."""

    def __init__(self, decode_on: DecodeOn, gpus: float = 1) -> None:
        """`gpus` is a fraction where several processes share them."""
        self.decode_on = decode_on
        self._free_bytes = int(gpus * _CAPACITY_BYTES)
        self._lock = threading.Lock()

    @property
    def cpu_turns(self) -> int:
        """In a server, the images that a core takes before the GPU: one running, and one queued."""
        return 0 if self.decode_on == "gpu" else 2

    @property
    def is_overfull(self) -> bool:
        """Under `gpu` no file is turned away, so whoever reads ahead must wait."""
        return self.decode_on == "gpu" and self._free_bytes <= 0

    def wants(self, sizes: Sequence[int | None]) -> bool:
        """Whether the GPU would take these files, if it had room."""
        if self.decode_on != "auto":
            return self.decode_on == "gpu"
        return any(not size or size >= _SMALLEST_FILE for size in sizes)

    def claim(self, sizes: Sequence[int | None]) -> int:
        """Claims capacity for files that would wait for a core. `release` it once answered.

        Returns the bytes claimed. 0 leaves the files to the CPU.
        """
        if not self.wants(sizes):
            return 0
        with self._lock:
            if self.decode_on == "auto" and self._free_bytes <= 0:
                return 0
            claimed = sum(max(size or _UNKNOWN_CLAIM, _LEAST_CLAIM) for size in sizes)
            self._free_bytes -= claimed
        return claimed

    def release(self, claimed: int) -> None:
        with self._lock:
            self._free_bytes += claimed
