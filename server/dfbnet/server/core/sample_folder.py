"""Keeps a random sample of recent images as they were sent, for `optimize` or the learner."""

import io
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from PIL import Image

from dfbnet.engines.bundle.files import write_atomically
from dfbnet.engines.learning.traffic_folder import TrafficFolder, kept_at

log = logging.getLogger(__name__)

# A phone's JPEG with a second picture inside is an MPO to Pillow.
_SUFFIXES = {"MPO": "jpeg"}
# Of files that wait for the disk. Past that, a slow disk loses samples and holds nothing up.
_BACKLOG_BYTES = 64 * 2**20
# A file takes whole blocks.
_BLOCK_BYTES = 4096
# Other replicas may write here too, so it looks again once it has written this share of the limit.
_LOOK_AGAIN = 0.02


class _Kept(NamedTuple):
    time_ns: int
    photo: Path
    # With its scores.
    size: int


class SampleFolder:
    """When it is full, the oldest samples make room. It never touches any other file."""

    def __init__(self, folder: TrafficFolder, most_bytes: float, rate: float, fills: bool) -> None:
        """It keeps the share `rate`. If it `fills`, it keeps every image until it is full."""
        folder.path.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        # Why the last sample could not be kept.
        self.problem: str | None = None
        self._most_bytes, self._rate, self._fills = most_bytes, rate, fills
        # When it began to fill, and what has been written since.
        self._since = self._written = 0
        self._look()
        self._backlog = 0
        self._lock = Lock()
        self._writer = ThreadPoolExecutor(1, "dfbnet-samples")

    @property
    def chance(self) -> float:
        """Of keeping the next image. It rests on earlier images alone, so it favours no kind.

        Once full, it falls as a reservoir's does: to the images that fit over all that have come.
        """
        if not self._fills:
            return self._rate
        return max(self._rate, min(1, math.exp(1 - self._written / self._most_bytes)))

    @property
    def is_empty(self) -> bool:
        return not self._kept

    @property
    def is_full(self) -> bool:
        return self._written >= self._most_bytes

    def refill(self, since: int) -> None:
        """Samples from before this time count for nothing, and make room first."""

        def start_again() -> None:
            self._since, self._written = since, 0
            with suppress(OSError):
                self._look()

        self._writer.submit(start_again)

    def offer(self, read: Callable[[], bytes], size: int, scores: bytes) -> None:
        with self._lock:
            # Its own size has no say, or large images would be lost first.
            if self._backlog >= _BACKLOG_BYTES:
                return
            self._backlog += (held := max(_BLOCK_BYTES, size + len(scores)))
        self._writer.submit(self._keep, read, scores, held)

    def close(self) -> None:
        self._writer.shutdown()

    def _keep(self, read: Callable[[], bytes], scores: bytes, held: int) -> None:
        try:
            self._write(read(), scores)
            self.problem = None
        except OSError as error:
            problem = f"Samples cannot be kept in {self.folder.path}: {error.strerror or error}"
            if not self.problem:
                log.warning("%s", problem)
            self.problem = problem
        finally:
            with self._lock:
                self._backlog -= held

    def _write(self, content: bytes, scores: bytes) -> None:
        if (size := _on_disk(len(content)) + _on_disk(len(scores))) > self._most_bytes:
            return
        if self._unseen > _LOOK_AGAIN * self._most_bytes:
            self._look()
        while self._bytes + size > self._most_bytes:
            oldest = self._kept.popleft()
            self._bytes -= oldest.size
            self.folder.scores_of(oldest.photo).unlink(missing_ok=True)
            oldest.photo.unlink(missing_ok=True)
        kind, now = Image.open(io.BytesIO(content)).format or "", time.time_ns()
        photo = self.folder.photo(now, _SUFFIXES.get(kind, kind.lower()))
        write_atomically(photo, content)
        self._kept.append(_Kept(now, photo, size))
        self._bytes += size
        self._written += size
        self._unseen += size
        if scores:
            write_atomically(self.folder.scores_of(photo), scores)

    def _look(self) -> None:
        self._kept = deque(
            _Kept(time_ns, photo, _size(photo) + _size(self.folder.scores_of(photo)))
            for photo in sorted(self.folder.path.iterdir())
            if (time_ns := kept_at(photo))
        )
        self._bytes, self._unseen = sum(item.size for item in self._kept), 0
        fresh = sum(item.size for item in self._kept if item.time_ns >= self._since)
        self._written = max(self._written, fresh)


def _on_disk(size: int) -> int:
    return math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return _on_disk(path.stat().st_size)
    return 0
