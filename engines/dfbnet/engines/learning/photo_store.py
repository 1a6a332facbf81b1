"""The photos that servers have kept in a sample folder: private, and each on record.

A record is an empty file, `.dfbnet/photos/SINCE-PHOTO.record`, so replicas need no lock.
SINCE is when the photo's age counts from. A file with no record is the user's, and is left alone.
"""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dfbnet.engines.bundle.files import make_private_folder, write_private
from dfbnet.engines.learning.traffic_folder import TrafficFolder, kept_at

_RECORD = re.compile(r"(\d+)-(sample-\d{19}\.\w+)\.record")
# Those that release 5f0f3d1 gave its photos, of which it kept no record.
_SUFFIXES = {".jpeg", ".png", ".webp", ".gif", ".bmp", ".tiff", ".avif", ".heif", ".ppm"}
_MINUTE_NS = 60 * 10**9


class StoredPhoto(NamedTuple):
    since_ns: int
    path: Path


class PhotoStore:
    def __init__(self, folder: TrafficFolder) -> None:
        self._folder, self._records = folder, folder.state / "photos"

    def photos(self) -> list[StoredPhoto]:
        """The oldest first. Any that an earlier release kept are recorded now."""
        self._make_private()
        # In this order, since another replica writes each record before its photo.
        files = {path for path in self._folder.path.iterdir() if kept_at(path)}
        records = filter(None, (_RECORD.fullmatch(path.name) for path in self._records.iterdir()))
        # Replicas that start together may both record a photo.
        since = {self._folder.path / found[2]: int(found[1]) for found in records}
        since |= self._adopt(files - since.keys())
        return sorted(StoredPhoto(since_ns, path) for path, since_ns in since.items())

    def add(self, content: bytes, suffix: str, scores: bytes) -> StoredPhoto:
        # Each time, as the user may have removed the folder.
        self._make_private()
        photo = StoredPhoto(now := time.time_ns(), self._folder.photo(now, suffix))
        self._record_of(photo).touch(0o600)
        try:
            if scores:
                write_private(self._folder.scores_of(photo.path), scores)
            write_private(partial := self._partial_of(photo), content)
            partial.replace(photo.path)
        except OSError:
            self.remove(photo)
            raise
        return photo

    def remove(self, photo: StoredPhoto) -> None:
        """The record goes last, so that a kill strands nothing."""
        scores = self._folder.scores_of(photo.path)
        for path in (photo.path, scores, self._partial_of(photo), self._record_of(photo)):
            path.unlink(missing_ok=True)

    def _adopt(self, files: set[Path]) -> dict[Path, int]:
        is_upgrade = not (done := self._records / "upgraded").exists()
        now, adopted = time.time_ns(), {}
        for path in files:
            with suppress(FileNotFoundError):
                # After the upgrade, only what an older replica wrote at the time in its name.
                # A copy can keep a file's mtime, but not its ctime.
                is_fresh = abs(path.stat().st_ctime_ns - (kept_at(path) or 0)) < _MINUTE_NS
                is_plain = path.is_file() and not path.is_symlink()
                if path.suffix in _SUFFIXES and is_plain and (is_upgrade or is_fresh):
                    self._record_of(StoredPhoto(now, path)).touch(0o600)
                    path.chmod(0o600)
                    with suppress(FileNotFoundError):
                        self._folder.scores_of(path).chmod(0o600)
                    adopted[path] = now
        done.touch(0o600)
        return adopted

    def _make_private(self) -> None:
        make_private_folder(self._folder.path)
        for folder in (self._folder.state, self._folder.state / "scores", self._records):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o700)

    def _record_of(self, photo: StoredPhoto) -> Path:
        return self._records / f"{photo.since_ns}-{photo.path.name}.record"

    def _partial_of(self, photo: StoredPhoto) -> Path:
        """Found from the record, so that what a kill leaves expires too."""
        return self._folder.state / f"{photo.path.stem}.partial"
