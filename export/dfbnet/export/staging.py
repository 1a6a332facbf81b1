"""Replacing a bundle so that, at every moment, its folder holds a whole one.

Files are named for their content, so new ones never overwrite old ones. They are moved in first;
replacing the manifest is the one step that switches over.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from dfbnet.engines.bundle.bundle import LOCK, MANIFEST, PREVIOUS, Bundle, readable_manifest
from dfbnet.engines.bundle.contents import engines_built_from, files_in_use, own_files
from dfbnet.engines.bundle.files import write_atomically
from dfbnet.engines.bundle.manifest import Manifest, StoredFile
from dfbnet.engines.bundle.ownership import record_files, scratch_folder
from dfbnet.engines.errors import BundleError, writing

log = logging.getLogger(__name__)


@contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """For a bundle that is to be published at `out`."""
    if out.exists() and not out.is_dir():
        raise BundleError(f"{out} is a file, and a bundle is a folder")
    for path in (out / MANIFEST, out / PREVIOUS):
        if path.exists() and b"dfbnet-bundle" not in path.read_bytes():
            raise BundleError(f"{path} is not dfbnet's; choose another --out, or remove it")
    with locked_scratch(out) as folder:
        yield folder


@contextmanager
def locked_scratch(out: Path) -> Iterator[Path]:
    """Inside `out`, so that it is on the same file system even if `out` is a mount."""
    created = not out.exists()
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / LOCK), scratch_folder(out, "export") as folder:
            yield folder
    except BaseException:
        if created:
            with suppress(OSError):
                (out / LOCK).unlink(missing_ok=True)
                out.rmdir()
        raise


def store(folder: Path, role: str, suffix: str, content: bytes | memoryview) -> StoredFile:
    digest = hashlib.sha256(content).hexdigest()
    file = StoredFile(name=f"{role}.{digest[:12]}{suffix}", sha256=digest)
    write_atomically(folder / file.name, content)
    return file


def publish(staged: Bundle, out: Path) -> Bundle:
    """The caller holds the lock of `out`."""
    new = {file.name for file in staged.manifest.files}
    record_files(out, ours := own_files(out) | new)
    for path in (*(staged.folder / name for name in new), *engines_built_from(staged.folder, new)):
        target = out / path.relative_to(staged.folder)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
    published = Bundle(out, _keeping_calibration(staged.manifest, out))
    published.write_manifest()

    stale = ours - (in_use := files_in_use(out))
    for path in (*engines_built_from(out, stale), *(out / name for name in stale)):
        path.unlink(missing_ok=True)
    # The new version is live by now, and a longer record does no harm.
    with suppress(OSError):
        record_files(out, in_use)
    return published


def _keeping_calibration(manifest: Manifest, out: Path) -> Manifest:
    """Exporting the same model again, say with a larger batch, must not undo `calibrate`."""
    if manifest.certificate:
        return manifest
    current = readable_manifest(out / MANIFEST)
    if not (current and (certificate := current.certificate)):
        return manifest
    kept = manifest.calibrated(certificate.thresholds, certificate)
    if changed := kept.differences_from(certificate):
        log.warning(
            "The calibrated thresholds and their certificate are dropped: the %s changed. "
            "`dfbnet calibrate` makes a new one, and `dfbnet rollback` brings the old version back",
            " and ".join(changed),
        )
        return manifest
    log.info("The calibrated thresholds and their certificate still hold, and are kept")
    return kept
