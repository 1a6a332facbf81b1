"""Replacing a packaged model, and keeping what the user added to it or edited.

A staged package is a folder like the model's: a version, and text files beside it. The version
records the hash of each file as dfbnet wrote it, by its path from the model's folder.
"""

import logging
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from dfbnet.engines.bundle.bundle import ENGINES, LOCK, MANIFEST
from dfbnet.engines.bundle.contents import engines_built_from, own_files
from dfbnet.engines.bundle.files import sha256_of, write_atomically
from dfbnet.engines.bundle.ownership import RECORD, record_hashes, recorded_hashes
from dfbnet.engines.errors import DfbnetError, writing

log = logging.getLogger(__name__)

# What a package replaces waits here. It is outside any scratch folder, so it survives a kill.
_REPLACED = ".dfbnet-replaced"


def own_version(model: Path) -> Path | None:
    """Raises on a version that dfbnet did not write, which Triton might serve instead."""
    versions = _versions(model)
    for version in reversed(versions):
        if (version / RECORD).exists():
            is_ours = f"{version.name}/model.py" in recorded_hashes(version)
        else:
            # Release 5f0f3d1 kept no record, and never left more than one version.
            has_parts = (version / "bundle" / MANIFEST).is_file() and (version / "dfbnet").is_dir()
            is_ours = has_parts and len(versions) == 1
        if not is_ours or version.is_symlink():
            raise DfbnetError(
                f"{version} was not written by dfbnet, and may be your only copy of that model; "
                f"move it out of the repository, or choose another --out"
            )
    return versions[0] if versions else None


def install(staged: Path, model: Path, old: Path | None) -> None:
    """While the files are swapped the model has no version, so Triton never loads a mixture."""
    (version,) = _versions(staged)
    new = {path.relative_to(staged).as_posix(): sha256_of(path) for path in _files(staged)}
    record_hashes(version, new)
    written = recorded_hashes(old) if old else {}
    texts = _texts_to_replace(staged, model, written, new)
    edited = [name for name in texts if _is_edited(model / name, written.get(name), new[name])]
    edited += _edits_in(old, version, written, new) if old else []
    if old and not written and edited == ["requirements.txt"]:
        # The file of release 5f0f3d1 must go, and no record says whether the user had added to it.
        _keep_a_copy(model / "requirements.txt")
    elif edited:
        raise DfbnetError(
            f"the package would overwrite {', '.join(edited)} in {model}, which may hold your "
            "changes. Move each out of that folder, package again, and then redo any changes"
        )
    if old:
        _copy_users_files(old, version)
    try:
        with writing(model):
            (model / _REPLACED).mkdir()
            for path in filter(Path.exists, [*_versions(model), *(model / n for n in texts)]):
                path.rename(model / _REPLACED / path.name)
            for name in (*texts, version.name):
                (staged / name).rename(model / name)
    finally:
        with suppress(OSError):
            finish_or_undo(model, staged)


def finish_or_undo(model: Path, scratch: Path) -> None:
    """Cleans up after `install`, however it ended. What is no longer needed goes into `scratch`."""
    if not (replaced := model / _REPLACED).exists():
        return
    if not own_version(model):
        for path in sorted(replaced.iterdir(), key=lambda path: path.name.isdecimal()):
            path.replace(model / path.name)
    replaced.rename(scratch / _REPLACED)


def _texts_to_replace(
    staged: Path, model: Path, written: dict[str, str], new: dict[str, str]
) -> list[str]:
    """A file that would be written the same as last time stays, with any edits."""
    names = sorted(path.name for path in staged.iterdir() if path.is_file())
    same = [name for name in names if written.get(name) == new[name] and (model / name).exists()]
    if edited := [name for name in same if _is_edited(model / name, new[name])]:
        log.info("Your changes to %s are kept", " and ".join(edited))
    return [name for name in names if name not in same]


def _edits_in(old: Path, version: Path, written: dict[str, str], new: dict[str, str]) -> list[str]:
    """Triton may build its engines again, which is no edit."""
    names = (Path(name) for name in written or [f"{old.name}/model.py"])
    inside = (name.relative_to(old.name) for name in names if name.is_relative_to(old.name))
    hashes = {
        f"{old.name}/{name}": new.get(f"{version.name}/{name}")
        for name in inside
        if not name.is_relative_to(f"bundle/{ENGINES}")
    }
    return [n for n, ours in hashes.items() if _is_edited(old.parent / n, written.get(n), ours)]


def _is_edited(path: Path, *our_hashes: str | None) -> bool:
    return path.exists() and sha256_of(path) not in our_hashes


def _keep_a_copy(path: Path) -> None:
    names = (f"{path.name}.previous{f'-{n}' if n > 1 else ''}" for n in count(1))
    kept = next(c for c in map(path.with_name, names) if not _is_edited(c, sha256_of(path)))
    write_atomically(kept, path.read_bytes())
    log.warning("If you had added to %s, copy your lines back from %s", path, kept.name)


def _copy_users_files(old: Path, new: Path) -> None:
    """Copied, not moved: if this run is killed, the next one deletes `new`."""
    ours = _own_paths(old)
    for path in set(_files(old)) - ours:
        if (new / path.relative_to(old)).exists():
            raise DfbnetError(f"{path} is yours, and the package needs its name; move it")

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in ours]

    with writing(new):
        shutil.copytree(old, new, symlinks=True, ignore=left_out, dirs_exist_ok=True)


def _own_paths(version: Path) -> set[Path]:
    written = {version.parent / name for name in recorded_hashes(version)}
    written = written or {version / "model.py", *_files(version / "dfbnet" / "engines")}
    # Triton builds engines in the bundle, and Python compiles the code.
    stored = own_files(bundle := version / "bundle")
    names = (*stored, MANIFEST, RECORD, LOCK, f"{ENGINES}/{LOCK}")
    built = (*engines_built_from(bundle, stored), *version.rglob("__pycache__/*.pyc"))
    return {version / RECORD, *written, *(bundle / name for name in names), *built}


def _versions(model: Path) -> list[Path]:
    return sorted(path for path in model.glob("*") if path.name.isdecimal())


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
