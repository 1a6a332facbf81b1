"""Keeps a random sample of recent images, for `optimize` or the learner."""

import io
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from PIL import Image

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.decoding import decode
from dfbnet.engines.images.stripping import without_metadata
from dfbnet.engines.learning.traffic_folder import TrafficFolder, sampled_at
from dfbnet.server.learning.sample_store import SampleStore, StoredImage

log = logging.getLogger(__name__)

# The most that may wait for the disk. Past that, a slow disk loses images and delays no request.
_BACKLOG_BYTES = 64 * 2**20
# A file takes whole blocks.
_BLOCK_BYTES = 4096
# An image may take min(max(share * limit, bytes), limit / 10).
_IMAGE_SHARE, _IMAGE_BYTES = 0.01, 2**20
# Other replicas may write here too, so rescan after writing this share of the limit.
_RESCAN_SHARE = 0.02
# And after this long, for the images of a replica that has stopped.
_RESCAN_SECONDS = 3600


class _Kept(NamedTuple):
    image: StoredImage
    # On disk, with its scores.
    size: int


class TrafficSampler:
    """Deletes images that are too old, and the oldest when the sample is full. No other file."""

    def __init__(
        self,
        folder: TrafficFolder,
        most_bytes: float,
        rate: float,
        fills: bool,
        most_seconds: float = math.inf,
    ) -> None:
        """Keeps the share `rate` of the images. With `fills`, all of them until it is full."""
        folder.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.path.mkdir(0o700, exist_ok=True)
        self.folder = folder
        # Why the last image could not be saved.
        self.problem: str | None = None
        self._most_bytes, self._rate, self._fills = most_bytes, rate, fills
        self._largest = min(max(_IMAGE_SHARE * most_bytes, _IMAGE_BYTES), most_bytes / 10)
        # When the sample began to fill, and the bytes written since.
        self._since = self._written = 0
        self._store, self._most_seconds = SampleStore(folder), most_seconds
        self._kept = deque[_Kept]()
        self._bytes = self._bytes_since_scan = self._backlog = 0
        self._scanned_at = -math.inf
        self._expiry: Future[None] | None = None
        # A full disk must not keep a server from starting.
        self._expire()
        self._lock = Lock()
        self._writer = ThreadPoolExecutor(1, "dfbnet-samples")

    @property
    def chance(self) -> float:
        """The probability of keeping the next image. Only earlier images set it, so it is fair.

        Once the sample is full, it is about `capacity / seen`, as in reservoir sampling.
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
        """Images from before this time no longer count, and are the first to be deleted."""

        def start_again() -> None:
            self._since, self._written = since, 0
            with suppress(OSError):
                self._scan()

        self._writer.submit(start_again)

    def expire(self) -> None:
        """Call it often, whether or not images come. It does not wait for the disk."""
        if not self._expiry or self._expiry.done():
            self._expiry = self._writer.submit(self._expire)

    def offer(self, read: Callable[[], bytes], size: int, scores: bytes) -> None:
        with self._lock:
            # This image's size is ignored, or large images would be lost first.
            if self._backlog >= _BACKLOG_BYTES:
                return
            self._backlog += (held := max(_BLOCK_BYTES, size + len(scores)))
        self._writer.submit(self._keep, read, scores, held)

    def close(self) -> None:
        self._writer.shutdown()

    def _keep(self, read: Callable[[], bytes], scores: bytes, held: int) -> None:
        try:
            with self._recording_problems():
                self._write(*without_metadata(read()), scores)
                self.problem = None
        except DfbnetError as error:
            log.warning("An image is left out of the sample: %s", error)
        finally:
            with self._lock:
                self._backlog -= held

    def _write(self, content: bytes, suffix: str, scores: bytes) -> None:
        if len(content) > self._largest:
            # At full size it would push out many others, and dropping it would bias the sample.
            # The scores are dropped, as they are for other pixels.
            content, suffix, scores = _scaled_down(content, self._largest), "png", b""
        if (size := _on_disk(len(content)) + _on_disk(len(scores))) > self._most_bytes:
            return
        if self._bytes_since_scan > _RESCAN_SHARE * self._most_bytes:
            self._scan()
        while self._bytes + size > self._most_bytes:
            self._remove_oldest()
        self._kept.append(_Kept(self._store.add(content, suffix, scores), size))
        self._bytes += size
        self._written += size
        self._bytes_since_scan += size

    def _expire(self) -> None:
        with self._recording_problems():
            if time.monotonic() - self._scanned_at > min(_RESCAN_SECONDS, self._most_seconds):
                self._scan()
            cutoff = time.time_ns() - self._most_seconds * 1e9
            while self._kept and self._kept[0].image.since_ns < cutoff:
                self._remove_oldest()
                # There is space again, which the chance must rise to fill.
                self._written = min(self._written, self._bytes)

    def _remove_oldest(self) -> None:
        self._bytes -= (oldest := self._kept.popleft()).size
        self._store.remove(oldest.image)

    def _scan(self) -> None:
        self._kept = deque(
            _Kept(image, _size(image.path) + _size(self.folder.scores_of(image.path)))
            for image in self._store.images()
        )
        self._bytes, self._bytes_since_scan = sum(item.size for item in self._kept), 0
        self._scanned_at = time.monotonic()
        fresh = (
            item.size for item in self._kept if (sampled_at(item.image.path) or 0) >= self._since
        )
        self._written = max(self._written, sum(fresh))

    @contextmanager
    def _recording_problems(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"The sample cannot be saved in {self.folder.path}: {error.strerror or error}"
            if not self.problem:
                log.warning("%s", problem)
            self.problem = problem


def _scaled_down(content: bytes, most_bytes: float) -> bytes:
    """An upright PNG, whose pixels would fit even if they did not compress."""
    most_pixels = most_bytes / 3
    # The file has been decoded once already, within the server's limit.
    image = decode(content, math.ceil(math.sqrt(most_pixels)), sys.maxsize)
    scale = min(1, math.sqrt(most_pixels / (image.width * image.height)))
    width, height = (max(1, int(side * scale)) for side in image.size)
    image = image.resize((width, height), Image.Resampling.LANCZOS)
    image.info.clear()
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _on_disk(size: int) -> int:
    return math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return _on_disk(path.stat().st_size)
    return 0
