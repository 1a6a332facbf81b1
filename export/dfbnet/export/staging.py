"""Replaces a bundle so that its folder holds a complete one at every moment.

Files are named for their content, so new ones never overwrite old ones. They are moved in first;
replacing the manifest is the one step that switches over.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from dfbnet.engines.bundle.bundle import ENGINES, LOCK, MANIFEST, Bundle, require_own_manifests
from dfbnet.engines.bundle.contents import engines_built_from, files_in_use, own_files
from dfbnet.engines.bundle.files import copy_file, write_atomically
from dfbnet.engines.bundle.manifest import Manifest, StoredFile
from dfbnet.engines.bundle.ownership import record_files, scratch_folder
from dfbnet.engines.errors import BundleError, writing
from dfbnet.engines.runtime.thresholds import leaving_at

log = logging.getLogger(__name__)


@contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """Where a bundle is built before it is published at `out`."""
    if out.exists() and not out.is_dir():
        raise BundleError(f"{out} is a file, and a bundle is a folder")
    require_own_manifests(out)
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


def copy_bundle(bundle: Bundle, folder: Path) -> Bundle:
    """Copies the current version, with any TensorRT engines that were built for it."""
    for file in bundle.manifest.files:
        copy_file(bundle.path(file), folder / file.name)
        for built in engines_built_from(bundle.folder, [file.name]):
            copy_file(built, folder / ENGINES / built.name)
    (copy := replace(bundle, folder=folder)).write_manifest()
    return copy


def publish(staged: Bundle, out: Path, keep_outgoing: bool = False) -> Bundle:
    """The caller holds the lock of `out`. If this raises, `out` has the versions that it had."""
    new = {file.name for file in staged.manifest.files}
    record_files(out, ours := own_files(out) | new)
    for path in (*(staged.folder / name for name in new), *engines_built_from(staged.folder, new)):
        target = out / path.relative_to(staged.folder)
        with writing(target):
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
    published = _keeping_calibration(staged.manifest, out)
    published.write_manifest(keep_outgoing)

    # The new version is live by now, and the next export clears what this one cannot.
    with suppress(OSError):
        stale = ours - (in_use := files_in_use(out))
        for path in (*engines_built_from(out, stale), *(out / name for name in stale)):
            path.unlink(missing_ok=True)
        record_files(out, in_use)
    return published


def _keeping_calibration(manifest: Manifest, out: Path) -> Bundle:
    """Exporting again must not undo `calibrate`, nor give up the bound that it was run for."""
    certificate = None
    with suppress(FileNotFoundError, BundleError):
        certificate = Bundle.read(out / MANIFEST).last_certificate
    if manifest.certificate or not certificate:
        return Bundle(out, manifest)
    kept = manifest.calibrated(certificate.thresholds, certificate)
    if not (changed := kept.differences_from(certificate)):
        log.info("The calibrated thresholds and their certificate still hold, and are kept")
        return Bundle(out, kept)
    if manifest.exits == 1:
        log.warning(
            "The new version has no early exits, so it saves nothing. `dfbnet optimize` with "
            "--data makes them, and `dfbnet rollback` brings the old version back"
        )
    else:
        log.warning(
            "The certificate no longer holds, since the %s changed, so the early exits start "
            "closed. `dfbnet calibrate` makes a new one, and `dfbnet rollback` brings the old "
            "version back",
            " and ".join(changed),
        )
    closed = leaving_at(manifest.exits - 1, manifest.exits)
    # The certificate is kept as a dropped one, so that the error budget still holds its bound.
    dropped = certificate if manifest.exits > 1 and manifest.task == certificate.task else None
    return Bundle(out, manifest.model_copy(update={"thresholds": closed}), dropped)
