"""A run's files: scratch space, and scores, which a killed run finds again.

Scores are kept image by image, so they also serve a sample that has grown or been thinned. Timings
are never kept: they hold only for one machine, as it was at the time.
"""

import hashlib
import logging
import shutil
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock

from dfbnet.engines.bundle.files import cache_folder_for
from dfbnet.engines.errors import DfbnetError, writing
from dfbnet.engines.runtime.task import Scores

log = logging.getLogger(__name__)

Item = TypeVar("Item")

# Images that are scored between two writes, and so the most that a kill can lose.
CHUNK = 50
_CHECKSUM_BYTES = 4
_TABLE = """CREATE TABLE IF NOT EXISTS scores (
    network TEXT, image INTEGER, row BLOB, PRIMARY KEY (network, image))"""


@dataclass(frozen=True)
class WorkFolder:
    scores: Path
    scratch: Path

    def cached(
        self,
        key: tuple[object, ...],
        images: dict[int, Item],
        compute: Callable[[list[Item]], Scores],
    ) -> Scores:
        """A row for each of `images`, keyed by digest. `key` has all else that rows depend on."""
        network, marks = _name(key), ", ".join("?" * len(images))
        query = (
            f"SELECT image, CAST(row AS BLOB) FROM scores WHERE network = ? AND image IN ({marks})"
        )
        with self._database() as database:
            stored = dict(database.execute(query, (network, *images)))
        rows = {
            image: row
            for image, kept in stored.items()
            if kept and kept == _with_checksum(network, image, row := kept[:-_CHECKSUM_BYTES])
        }
        if damaged := len(stored) - len(rows):
            log.warning(
                "Scoring %d images again: their rows in %s are damaged", damaged, self._file
            )
        if missing := [image for image in images if image not in rows]:
            computed = compute([images[image] for image in missing])
            rows |= {image: row.tobytes() for image, row in zip(missing, computed, strict=True)}
            with self._database() as database:
                new = ((network, n, _with_checksum(network, n, rows[n])) for n in missing)
                database.executemany("INSERT OR REPLACE INTO scores VALUES (?, ?, ?)", new)
        return np.stack([np.frombuffer(rows[image], np.float32) for image in images])

    def images(self, key: tuple[object, ...]) -> set[int]:
        """The digests of the images that have a row."""
        with self._database() as database:
            found = database.execute("SELECT image FROM scores WHERE network = ?", (_name(key),))
            return {image for (image,) in found}

    def forget_all_but(self, images: Iterable[int]) -> None:
        """For scores that are kept while the sample turns over."""
        with self._database() as database:
            database.execute("CREATE TEMP TABLE kept (image INTEGER PRIMARY KEY)")
            database.executemany("INSERT OR IGNORE INTO kept VALUES (?)", zip(images))
            database.execute("DELETE FROM scores WHERE image NOT IN kept")

    @property
    def _file(self) -> Path:
        return self.scores / "scores.sqlite"

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with writing(self._file):
            self.scores.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self._file, timeout=60)) as database, database:
                database.execute(_TABLE)
                yield database
        # The second is for when SQLite's message quotes the damaged bytes.
        except (sqlite3.Error, UnicodeDecodeError) as error:
            reason = error if isinstance(error, sqlite3.Error) else "it is damaged"
            raise DfbnetError(
                f"cannot keep scores in {self._file}: {reason}. "
                "It only saves time, and can be deleted"
            ) from error


def _with_checksum(network: str, image: int, row: bytes) -> bytes:
    """SQLite notices no damage inside a row, and a proof would then rest on wrong scores."""
    return row + zlib.crc32(f"{network} {image} ".encode() + row).to_bytes(_CHECKSUM_BYTES)


def _name(key: tuple[object, ...]) -> str:
    # The 2 is the layout of a row, so that rows with no checksum do not count as damaged.
    return hashlib.sha256(repr((2, key)).encode()).hexdigest()[:32]


@contextmanager
def work_folder(out: Path, keep_scores: Path | None) -> Iterator[WorkFolder]:
    """Keyed by `out`, so that a run which did not finish leaves its scores to the next."""
    folder = cache_folder_for("unfinished", out)
    scores, scratch = folder / "scores", folder / "scratch"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if scores.exists():
            log.info("Reusing the scores that an unfinished run left in %s", scores)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield WorkFolder(keep_scores or scores, scratch)
        finally:
            shutil.rmtree(scratch)
        shutil.rmtree(scores, ignore_errors=True)
