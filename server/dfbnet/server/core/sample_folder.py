"""Keeps a random sample of recent images as they were sent, for the next `optimize`."""

import io
import logging
import re
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import BoundedSemaphore

from PIL import Image

from dfbnet.engines.bundle.files import write_atomically

log = logging.getLogger(__name__)

_OUR_NAME = re.compile(r"sample-\d{19}\.\w+")
# A phone's JPEG with a second picture inside is an MPO to Pillow.
_SUFFIXES = {"MPO": "jpeg"}
# Files that wait for the disk. Past that, a slow disk loses samples and holds nothing up.
_BACKLOG = 4
# A file takes at least a block.
_BLOCK_BYTES = 4096


class SampleFolder:
    """When it is full, its own oldest files make room. It never touches any other."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._most_bytes = most_bytes
        ours = sorted(path for path in folder.iterdir() if _OUR_NAME.fullmatch(path.name))
        self._kept = deque((path, max(_BLOCK_BYTES, path.stat().st_size)) for path in ours)
        self._bytes = sum(size for _, size in self._kept)
        self._room = BoundedSemaphore(_BACKLOG)
        self._writer = ThreadPoolExecutor(1, "dfbnet-samples")
        self._has_warned = False

    def offer(self, read: Callable[[], bytes]) -> None:
        if self._room.acquire(blocking=False):
            self._writer.submit(self._keep, read)

    def close(self) -> None:
        self._writer.shutdown()

    def _keep(self, read: Callable[[], bytes]) -> None:
        try:
            self._write(read())
        except OSError as error:
            if not self._has_warned:
                log.warning("Samples cannot be kept in %s: %s", self._folder, error)
            self._has_warned = True
        finally:
            self._room.release()

    def _write(self, content: bytes) -> None:
        if (size := max(_BLOCK_BYTES, len(content))) > self._most_bytes:
            return
        while self._bytes + size > self._most_bytes:
            oldest, freed = self._kept.popleft()
            self._bytes -= freed
            oldest.unlink(missing_ok=True)
        kind = Image.open(io.BytesIO(content)).format or ""
        path = self._folder / f"sample-{time.time_ns()}.{_SUFFIXES.get(kind, kind.lower())}"
        write_atomically(path, content)
        self._kept.append((path, size))
        self._bytes += size
