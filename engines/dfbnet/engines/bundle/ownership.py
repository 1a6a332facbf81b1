"""Recording what dfbnet writes in a user's folder. Nothing else there may be deleted.

A name alone proves nothing: `checkpoint.202412311200.pt` looks like one of a bundle's files.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from dfbnet.engines.bundle.files import write_atomically
from dfbnet.engines.errors import writing

RECORD = ".dfbnet-files.json"
_SCRATCH_PREFIX = ".staging-"
# A file inside a scratch folder, which holds the folder's purpose.
_SCRATCH_MARK = ".dfbnet-scratch"


def recorded_files(folder: Path) -> set[str]:
    """Empty if the record is missing or damaged, so that nothing is deleted."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
        return set(map(os.fspath, json.loads((folder / RECORD).read_bytes())["files"]))
    return set()


def record_files(folder: Path, names: Iterable[str]) -> None:
    """Replaces the record. Call it before the files appear, so that a kill leaves none unlisted."""
    write_atomically(folder / RECORD, json.dumps({"files": sorted(names)}, indent=1).encode())


def recorded_hashes(folder: Path) -> dict[str, str]:
    """The hashes by file name. Empty if the record is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
        return dict(json.loads((folder / RECORD).read_bytes())["sha256"])
    return {}


def record_hashes(folder: Path, hashes: Mapping[str, str]) -> None:
    """In place of `record_files`, for files that the user may edit."""
    write_atomically(folder / RECORD, json.dumps({"sha256": hashes}, indent=1).encode())


@contextmanager
def scratch_folder(parent: Path, purpose: str) -> Iterator[Path]:
    """A new folder that lasts for the block. The caller holds a lock on `purpose` in `parent`."""
    remove_scratch_folders(parent, purpose)
    with writing(parent):
        folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
    try:
        with writing(parent):
            (folder / _SCRATCH_MARK).write_bytes(os.fsencode(purpose))
        yield folder
    finally:
        # The work may be done by now, and the next run removes what is left.
        with suppress(OSError):
            _remove_scratch(folder)


def remove_scratch_folders(parent: Path, purpose: str) -> None:
    """Removes the scratch folders that killed runs left behind."""
    for folder in parent.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):
            is_ours = (folder / _SCRATCH_MARK).read_bytes() == os.fsencode(purpose)
            # A copy that the user made has the mark too, but not a name from `mkdtemp`.
            is_original = re.fullmatch(r"\w{8}", folder.name.removeprefix(_SCRATCH_PREFIX))
            if is_ours and is_original and not folder.is_symlink():
                _remove_scratch(folder)


def _remove_scratch(folder: Path) -> None:
    """The mark is deleted last, so that the next run can finish this after a kill."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _SCRATCH_MARK:
            path.unlink()
    shutil.rmtree(folder)
