"""Writing files so that a crash never leaves half of one."""

import hashlib
import os
import uuid
from pathlib import Path

import platformdirs


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("DFBNET_CACHE") or platformdirs.user_cache_dir("dfbnet"))


def cache_folder_for(kind: str, path: Path) -> Path:
    """One that every run finds again by `path`."""
    return cache_folder() / kind / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
