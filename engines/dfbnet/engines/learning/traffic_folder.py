"""The layout of one model's sample folder.

for-NAME/sample-TIME.jpeg               an image, without its metadata
for-NAME/.dfbnet/scores/sample-TIME     the full model's scores, if the image reached it
for-NAME/.dfbnet/photos/                a marker for each image; see the server's sample_store.py
for-NAME/.dfbnet/brief.json             the servers' `LearnerConfig`
for-NAME/.dfbnet/learner.json           the `LearnerStatus`
for-NAME/.dfbnet/                       the learner's lock, and the replicas' error budgets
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
from dfbnet.engines.learning.messages import LearnerConfig, LearnerStatus
from dfbnet.engines.runtime.task import Scores

Message = TypeVar("Message", LearnerConfig, LearnerStatus)

MODEL_PREFIX = "for-"
_IMAGE_NAME = re.compile(r"sample-(\d{19})\.\w+")
_FILE_NAMES = {LearnerConfig: "brief.json", LearnerStatus: "learner.json"}


@dataclass(frozen=True)
class TrafficFolder:
    path: Path

    @classmethod
    def within(cls, parent: Path, model: str) -> Self:
        return cls(parent / f"{MODEL_PREFIX}{quote(model, safe='')}")

    @property
    def state(self) -> Path:
        """Hidden, so that a search for images skips it."""
        return self.path / ".dfbnet"

    def image_path(self, time_ns: int, suffix: str) -> Path:
        return self.path / f"sample-{time_ns}.{suffix}"

    def scores_of(self, image: Path) -> Path:
        return self.state / "scores" / image.stem

    def learner_lock(self) -> FileLock:
        """Whoever holds it is the learner. The system frees it when that process ends."""
        self.state.mkdir(parents=True, exist_ok=True)
        return FileLock(self.state / "learner.lock", thread_local=False)

    def read(self, kind: type[Message]) -> Message:
        """A missing or corrupted file gives the defaults."""
        with suppress(FileNotFoundError, ValidationError):
            return kind.model_validate_json((self.state / _FILE_NAMES[kind]).read_bytes())
        return kind()

    def write(self, message: LearnerConfig | LearnerStatus) -> None:
        write_atomically(
            self.state / _FILE_NAMES[type(message)], message.model_dump_json(indent=2).encode()
        )


def sampled_at(image: Path) -> int | None:
    """When a server sampled the image, in nanoseconds. None for a file that no server wrote."""
    return int(found[1]) if (found := _IMAGE_NAME.fullmatch(image.name)) else None


def pack_scores(scores: Scores, manifest: Manifest, resizing: Resizing) -> bytes:
    return _origin(manifest, resizing) + scores.tobytes()


def unpack_scores(content: bytes, manifest: Manifest, resizing: Resizing) -> Scores | None:
    """None if the scores are another model's, or are truncated."""
    row = content.removeprefix(_origin(manifest, resizing))
    is_complete = len(content) > len(row) == manifest.main_stream.scores.row_bytes
    return np.frombuffer(row, np.float32) if is_complete else None


def _origin(manifest: Manifest, resizing: Resizing) -> bytes:
    return hashlib.sha256(f"{manifest.model_id} {resizing}".encode()).digest()[:16]
