"""A bundle on disk."""

import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock
from safetensors import safe_open

from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.files import sha256_of, write_atomically
from dfbnet.engines.bundle.manifest import Graph, Manifest, Precision, StoredFile
from dfbnet.engines.bundle.ownership import record_files, recorded_files
from dfbnet.engines.bundle.versioning import NewerFormatError, parse_stored
from dfbnet.engines.errors import BundleError, writing

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
# The previous version's manifest, whose files stay in the folder.
PREVIOUS = "previous.json"
# A copy of the manifest that is being replaced; see `_switch`.
_OUTGOING = ".dfbnet-previous.json"
ENGINES = "engines"
# Held by whoever writes to a bundle. Readers need none, as every change is atomic.
LOCK = ".lock"
# Identifies a manifest as dfbnet's, even if the rest of the file is damaged.
_FORMAT_FIELD = re.compile(r'"format"\s*:\s*"dfbnet-bundle"')


@dataclass(frozen=True)
class GraphFolder:
    """All that a back end needs to run ONNX graphs, which need not be those of a bundle."""

    folder: Path
    precision: Precision
    max_batch: int

    def largest_batch(self, graph: Graph) -> int:
        return self.max_batch

    def path(self, file: StoredFile) -> Path:
        return self.folder / file.name


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    # A certificate that is stored in the manifest, but no longer matches the bundle.
    dropped_certificate: Certificate | None = None

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """Reads the manifest, and checks every file against its hash."""
        path = Path(folder, MANIFEST)
        if not path.is_file():
            raise BundleError(
                f"{folder} is not a bundle, which is a folder with a {MANIFEST}; "
                "`export-engines` makes one from a checkpoint"
            )
        bundle = cls.read(path)
        if dropped := bundle.dropped_certificate:
            log.warning(
                "The certificate in %s is dropped: the %s changed. `dfbnet calibrate` makes a new "
                "one",
                path,
                " and ".join(bundle.manifest.differences_from(dropped)),
            )
        bundle.check_files()
        return bundle

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads the manifest at `path`, and checks no file."""
        stored = parse_stored(path.read_bytes(), Manifest, path)
        if stored.certificate and stored.differences_from(stored.certificate):
            uncertified = stored.model_copy(update={"certificate": None})
            return cls(path.parent, uncertified, stored.certificate)
        return cls(path.parent, stored)

    @property
    def last_certificate(self) -> Certificate | None:
        """The certificate, even if it no longer holds: it shows which bound the user wants."""
        return self.manifest.certificate or self.dropped_certificate

    def check_files(self) -> None:
        for file in self.manifest.files:
            if not self.path(file).is_file():
                raise BundleError(f"{self.path(file)} is missing; export the bundle again")
            if sha256_of(self.path(file)) != file.sha256:
                raise BundleError(f"{self.path(file)} is damaged; export the bundle again")

    def path(self, file: StoredFile) -> Path:
        return self.folder / file.name

    @property
    def precision(self) -> Precision:
        return self.manifest.precision

    @property
    def max_batch(self) -> int:
        return self.manifest.max_batch

    def largest_batch(self, graph: Graph) -> int:
        return self.manifest.largest_batch(graph)

    def has_exported_thresholds(self) -> bool:
        """Whether the thresholds are still the checkpoint's, and were never calibrated."""
        with safe_open(self.path(self.manifest.checkpoint), "np") as file:
            described = json.loads(file.metadata()["dfbnet"])
        return tuple(described["thresholds"]) == self.manifest.thresholds

    def write_manifest(self, keep_outgoing: bool = False) -> None:
        """Makes this the current version. The outgoing one is kept if it is worth a rollback."""
        require_own_manifests(self.folder)
        _finish_switch(self.folder)
        outgoing, previous = (readable_manifest(self.folder / n) for n in (MANIFEST, PREVIOUS))
        stored = self.manifest.model_copy(update={"certificate": self.last_certificate})
        content = f"{stored.model_dump_json(indent=2)}\n".encode()
        if keep_outgoing or (outgoing and _is_worth_keeping(outgoing, self.manifest, previous)):
            if previous:
                # No manifest will name these files, so they are recorded for the next export.
                displaced = {file.name for file in previous.files}
                record_files(self.folder, recorded_files(self.folder) | displaced)
            _switch(self.folder, content)
        else:
            write_atomically(self.folder / MANIFEST, content)

    def set_defaults(self, thresholds: tuple[float, ...], certificate: Certificate | None) -> None:
        with FileLock(self.folder / LOCK):
            current = read_manifest(self.folder / MANIFEST)
            if current.segments != self.manifest.segments:
                raise BundleError(f"{self.folder} was exported again meanwhile; calibrate it again")
            Bundle(self.folder, current.calibrated(thresholds, certificate)).write_manifest()


def roll_back(
    folder: Path, only: tuple[str, str | None] | None = None, timeout: float = -1
) -> Manifest:
    """Swaps the current version and the previous one, and returns the one that is current now.

    `only` names the expected (current, previous) versions. If they differ, nothing happens,
    since another replica may have rolled back first.
    """
    if not previous_manifest(folder).is_file():
        raise BundleError(f"{folder} is not a bundle with a previous version: it has no {PREVIOUS}")
    with FileLock(folder / LOCK, timeout):
        _finish_switch(folder)
        previous = Bundle.read(folder / PREVIOUS)
        if only:
            current = read_manifest(folder / MANIFEST)
            if (current.version, previous.manifest.version) != only:
                return current
        previous.check_files()
        _switch(folder, (folder / PREVIOUS).read_bytes())
    return previous.manifest


def require_own_manifests(folder: Path) -> None:
    """Refuses to overwrite a manifest that is not dfbnet's, or that has a newer format."""
    for path in filter(Path.exists, (folder / MANIFEST, folder / PREVIOUS)):
        content = path.read_bytes()
        if not _FORMAT_FIELD.search(content.decode(json.detect_encoding(content), "replace")):
            raise BundleError(
                f"{path} is not dfbnet's, and a bundle needs that name; move it, or keep the "
                "bundle in another folder"
            )
        try:
            read_manifest(path)
        except NewerFormatError:
            raise
        except BundleError:
            continue  # Exporting again is the fix for a damaged bundle.


def previous_manifest(folder: Path) -> Path:
    """The previous version's manifest, even after an interrupted `_switch`."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if (folder / _OUTGOING).read_bytes() != (folder / MANIFEST).read_bytes():
            return folder / _OUTGOING
    return folder / PREVIOUS


def readable_manifest(path: Path) -> Manifest | None:
    with suppress(FileNotFoundError, BundleError):
        return read_manifest(path)
    return None


def read_manifest(path: Path) -> Manifest:
    return Bundle.read(path).manifest


def _is_worth_keeping(outgoing: Manifest, new: Manifest, previous: Manifest | None) -> bool:
    if outgoing.version == new.version:
        return bool(outgoing.certificate and not new.certificate)
    # An export that is then calibrated is one rollout, so it is no rollback target.
    is_halfway = outgoing.segments == new.segments
    return bool(outgoing.certificate or not (previous and (previous.certificate or is_halfway)))


def _switch(folder: Path, manifest: bytes) -> None:
    """Makes `manifest` current, and the current manifest previous, in one atomic step.

    That step is the second write. Until then the copy equals the manifest, and means nothing.
    From then on it differs, and is the previous manifest, whether or not it has that name yet.
    """
    try:
        write_atomically(folder / _OUTGOING, (folder / MANIFEST).read_bytes())
        write_atomically(folder / MANIFEST, manifest)
    finally:
        with suppress(OSError):
            _finish_switch(folder)


def _finish_switch(folder: Path) -> None:
    """Every writer calls this first, since the last writer may have been killed."""
    with writing(folder / PREVIOUS):
        if previous_manifest(folder).name == _OUTGOING:
            (folder / _OUTGOING).replace(folder / PREVIOUS)
        else:
            (folder / _OUTGOING).unlink(missing_ok=True)
