"""Where things lie in one model's sample folder.

for-NAME/sample-TIME.jpeg               a photo, without its metadata
for-NAME/.dfbnet/scores/sample-TIME     the full model's scores, if it reached that
for-NAME/.dfbnet/photos/                a record of each photo; see photo_store.py
for-NAME/.dfbnet/                       the two notes, the learner's lock, replicas' accounts
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import quote

import numpy as np
from filelock import FileLock
from pydantic import ValidationError

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.files import write_atomically
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.learning.notes import Brief, LearnerStatus
from dfbnet.engines.runtime.task import Scores

Note = TypeVar("Note", Brief, LearnerStatus)

MODEL_PREFIX = "for-"
_PHOTO = re.compile(r"sample-(\d{19})\.\w+")
_NOTES = {Brief: "brief.json", LearnerStatus: "learner.json"}


@dataclass(frozen=True)
class TrafficFolder:
    path: Path

    @classmethod
    def within(cls, parent: Path, model: str) -> Self:
        return cls(parent / f"{MODEL_PREFIX}{quote(model, safe='')}")

    @property
    def state(self) -> Path:
        """Hidden, so that a search for images passes over it."""
        return self.path / ".dfbnet"

    def photo(self, time_ns: int, suffix: str) -> Path:
        return self.path / f"sample-{time_ns}.{suffix}"

    def scores_of(self, photo: Path) -> Path:
        return self.state / "scores" / photo.stem

    def learner_lock(self) -> FileLock:
        """Whoever holds it is the learner. The system frees it when that process ends."""
        self.state.mkdir(parents=True, exist_ok=True)
        return FileLock(self.state / "learner.lock", thread_local=False)

    def read(self, kind: type[Note]) -> Note:
        """A note that is missing or damaged is an empty one."""
        with suppress(FileNotFoundError, ValidationError):
            return kind.model_validate_json((self.state / _NOTES[kind]).read_bytes())
        return kind()

    def write(self, note: Brief | LearnerStatus) -> None:
        write_atomically(self.state / _NOTES[type(note)], note.model_dump_json(indent=2).encode())


def kept_at(photo: Path) -> int | None:
    """In nanoseconds. None for a file that no server wrote."""
    return int(found[1]) if (found := _PHOTO.fullmatch(photo.name)) else None


def pack_scores(scores: Scores, manifest: Manifest, resizing: Resizing) -> bytes:
    return _origin(manifest, resizing) + scores.tobytes()


def unpack_scores(content: bytes, manifest: Manifest, resizing: Resizing) -> Scores | None:
    """None if they are another model's, or are cut short."""
    row = content.removeprefix(_origin(manifest, resizing))
    is_whole = len(content) > len(row) == manifest.main_stream.scores.row_bytes
    return np.frombuffer(row, np.float32) if is_whole else None


def _origin(manifest: Manifest, resizing: Resizing) -> bytes:
    return hashlib.sha256(f"{manifest.model_id} {resizing}".encode()).digest()[:16]
