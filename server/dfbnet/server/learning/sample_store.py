"""The images that servers have saved in a sample folder. Each is private, and has a marker.

A marker is an empty file, `.dfbnet/photos/SINCE-IMAGE.record`, so replicas need no lock.
SINCE is when the image's age counts from. A file with no marker is the user's, and is left alone.
"""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dfbnet.engines.bundle.files import make_private_folder, write_private
from dfbnet.engines.learning.traffic_folder import TrafficFolder, sampled_at

_MARKER = re.compile(r"(\d+)-(sample-\d{19}\.\w+)\.record")
# The suffixes of the images that release 5f0f3d1 saved, which have no markers.
_SUFFIXES = {".jpeg", ".png", ".webp", ".gif", ".bmp", ".tiff", ".avif", ".heif", ".ppm"}
_MINUTE_NS = 60 * 10**9


class StoredImage(NamedTuple):
    since_ns: int
    path: Path


class SampleStore:
    def __init__(self, folder: TrafficFolder) -> None:
        self._folder, self._markers = folder, folder.state / "photos"

    def images(self) -> list[StoredImage]:
        """The oldest first. Any that an earlier release saved get their markers now."""
        self._make_private()
        # In this order, since another replica writes each marker before its image.
        files = {path for path in self._folder.path.iterdir() if sampled_at(path)}
        markers = filter(None, (_MARKER.fullmatch(path.name) for path in self._markers.iterdir()))
        # Replicas that start together may both mark an image.
        since = {self._folder.path / found[2]: int(found[1]) for found in markers}
        since |= self._adopt(files - since.keys())
        return sorted(StoredImage(since_ns, path) for path, since_ns in since.items())

    def add(self, content: bytes, suffix: str, scores: bytes) -> StoredImage:
        # Each time, as the user may have removed the folder.
        self._make_private()
        image = StoredImage(now := time.time_ns(), self._folder.image_path(now, suffix))
        self._marker_of(image).touch(0o600)
        try:
            if scores:
                write_private(self._folder.scores_of(image.path), scores)
            write_private(partial := self._partial_of(image), content)
            partial.replace(image.path)
        except OSError:
            self.remove(image)
            raise
        return image

    def remove(self, image: StoredImage) -> None:
        """The marker goes last, so that a kill leaves no file that never expires."""
        scores = self._folder.scores_of(image.path)
        for path in (image.path, scores, self._partial_of(image), self._marker_of(image)):
            path.unlink(missing_ok=True)

    def _adopt(self, files: set[Path]) -> dict[Path, int]:
        is_upgrade = not (done := self._markers / "upgraded").exists()
        now, adopted = time.time_ns(), {}
        for path in files:
            with suppress(FileNotFoundError):
                # After the upgrade, only what an older replica wrote at the time in its name.
                # A copy can keep a file's mtime, but not its ctime.
                is_fresh = abs(path.stat().st_ctime_ns - (sampled_at(path) or 0)) < _MINUTE_NS
                is_plain = path.is_file() and not path.is_symlink()
                if path.suffix in _SUFFIXES and is_plain and (is_upgrade or is_fresh):
                    self._marker_of(StoredImage(now, path)).touch(0o600)
                    path.chmod(0o600)
                    with suppress(FileNotFoundError):
                        self._folder.scores_of(path).chmod(0o600)
                    adopted[path] = now
        done.touch(0o600)
        return adopted

    def _make_private(self) -> None:
        make_private_folder(self._folder.path)
        for folder in (self._folder.state, self._folder.state / "scores", self._markers):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o700)

    def _marker_of(self, image: StoredImage) -> Path:
        return self._markers / f"{image.since_ns}-{image.path.name}.record"

    def _partial_of(self, image: StoredImage) -> Path:
        """Named after the image, so that a half-written file expires with its marker."""
        return self._folder.state / f"{image.path.stem}.partial"
