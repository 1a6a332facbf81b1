"""The version folders of a packaged model: which one dfbnet wrote, and what the user added."""

import shutil
from pathlib import Path

from dfbnet.engines.bundle.bundle import ENGINES, LOCK, MANIFEST, PREVIOUS
from dfbnet.engines.bundle.contents import engines_built_from, own_files
from dfbnet.engines.bundle.ownership import RECORD, record_files, recorded_files
from dfbnet.engines.errors import DfbnetError, writing


def record_version(version: Path) -> None:
    """Each name starts with the version's, so a copy under another number is the user's."""
    record_files(version, (path.relative_to(version.parent).as_posix() for path in _files(version)))


def own_version(model: Path) -> Path | None:
    """Raises if the model has any other, which Triton might serve in the new one's place."""
    versions = sorted(path for path in model.glob("*") if path.name.isdecimal())
    for version in reversed(versions):
        if (version / RECORD).exists():
            is_ours = f"{version.name}/model.py" in recorded_files(version)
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


def copy_users_files(old: Path, new: Path) -> None:
    """Copied, not moved: if this run is killed, the next one deletes `new`."""
    ours = _own_paths(old)
    for path in _files(old):
        if path not in ours and path.parent.name != "__pycache__":
            if (target := new / path.relative_to(old)).exists():
                raise DfbnetError(f"{path} is yours, and the package needs its name; move it")
            with writing(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, target, follow_symlinks=False)


def _own_paths(version: Path) -> set[Path]:
    written = {version.parent / name for name in recorded_files(version)}
    written = written or {version / "model.py", *_files(version / "dfbnet" / "engines")}
    # Triton builds engines in the bundle, and `calibrate` may have been run on it.
    stored = own_files(bundle := version / "bundle")
    names = (*stored, MANIFEST, PREVIOUS, RECORD, LOCK, f"{ENGINES}/{LOCK}")
    built = engines_built_from(bundle, stored)
    return {version / RECORD, *written, *(bundle / name for name in names), *built}


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
