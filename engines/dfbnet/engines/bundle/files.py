"""Writing files so that a crash never leaves half of one, and keeping private ones private."""

import hashlib
import os
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from dfbnet.engines.errors import writing


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_private(path: Path, content: bytes) -> None:
    """Writes a file that only its owner can read, from the first byte. Not atomic."""
    with writing(path), _create(path, 0o600) as file:
        file.write(content)


def make_private_folder(folder: Path) -> None:
    """A folder for users' images: no other account can enter it, and git ignores its contents."""
    with writing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        ignore = folder / ".gitignore"
        rules = ignore.read_bytes().splitlines() if ignore.exists() else []
        if b"*" not in rules:
            write_atomically(ignore, b"\n".join([*rules, b"*\n"]))


def copy_file(source: Path, target: Path) -> None:
    """As with `cp`, the copy of a private file is private."""
    with source.open("rb") as original, writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        is_shared = os.fstat(original.fileno()).st_mode & 0o044
        with _create(target, 0o666 if is_shared else 0o600) as copy:
            shutil.copyfileobj(original, copy)


def _create(path: Path, mode: int) -> BinaryIO:
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode))


def require_writable(path: Path) -> None:
    """Fails now, not after the hours of work whose result goes into the file."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent) as file:
            file.write(b"\0")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("DFBNET_CACHE") or platformdirs.user_cache_dir("dfbnet"))


def cache_folder_for(kind: str, path: Path) -> Path:
    """A private cache folder, for images and their features, that is keyed by `path`."""
    folder = cache_folder() / kind / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    make_private_folder(folder)
    return folder
