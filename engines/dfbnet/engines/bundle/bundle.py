"""A bundle on disk."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock
from safetensors import safe_open

from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.files import sha256_of, write_together
from dfbnet.engines.bundle.manifest import Graph, Manifest, Precision, StoredFile
from dfbnet.engines.bundle.ownership import record_files, recorded_files
from dfbnet.engines.bundle.versioning import parse_stored
from dfbnet.engines.errors import BundleError

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
# The manifest of the version before, whose files stay in the folder.
PREVIOUS = "previous.json"
ENGINES = "engines"
# Held by whoever writes to a bundle. Readers need none, as every change is atomic.
LOCK = ".lock"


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
    # One that the manifest holds, and that is no longer for this bundle.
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
        stored = parse_stored(path.read_bytes(), Manifest, path)
        manifest = _without_a_stale_certificate(stored, path)
        bundle = cls(Path(folder), manifest, None if manifest.certificate else stored.certificate)
        bundle.check_files()
        return bundle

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
        """Whether they are still the checkpoint's, which no one chose for this bundle."""
        with safe_open(self.path(self.manifest.checkpoint), "np") as file:
            described = json.loads(file.metadata()["dfbnet"])
        return tuple(described["thresholds"]) == self.manifest.thresholds

    def write_manifest(self) -> None:
        """Makes this the current version, and keeps the one that it replaces if that is of use."""
        outgoing, previous = (readable_manifest(self.folder / n) for n in (MANIFEST, PREVIOUS))
        contents = {}
        if outgoing and outgoing.version != self.manifest.version:
            # An export that is then calibrated is one rollout, and no version to return to.
            is_halfway = outgoing.segments == self.manifest.segments
            if outgoing.certificate or not (previous and (previous.certificate or is_halfway)):
                contents[self.folder / PREVIOUS] = (self.folder / MANIFEST).read_bytes()
                if previous:
                    # No manifest will name them, and the next export is to clear them.
                    displaced = {file.name for file in previous.files}
                    record_files(self.folder, recorded_files(self.folder) | displaced)
        text = self.manifest.model_dump_json(indent=2) + "\n"
        write_together(contents | {self.folder / MANIFEST: text.encode()})

    def set_defaults(self, thresholds: tuple[float, ...], certificate: Certificate | None) -> None:
        with FileLock(self.folder / LOCK):
            current = read_manifest(self.folder / MANIFEST)
            if current.segments != self.manifest.segments:
                raise BundleError(f"{self.folder} was exported anew meanwhile; calibrate it again")
            Bundle(self.folder, current.calibrated(thresholds, certificate)).write_manifest()


def roll_back(
    folder: Path, only: tuple[str, str | None] | None = None, timeout: float = -1
) -> Manifest:
    """Swaps the current version and the previous one, and returns the one that is current now.

    With `only`, nothing happens unless those are the two: another replica may have been first.
    """
    if not (folder / PREVIOUS).is_file():
        raise BundleError(f"{folder} is not a bundle with a previous version: it has no {PREVIOUS}")
    with FileLock(folder / LOCK, timeout):
        previous = Bundle(folder, read_manifest(folder / PREVIOUS))
        if only:
            current = read_manifest(folder / MANIFEST)
            if (current.version, previous.manifest.version) != only:
                return current
        previous.check_files()
        outgoing, incoming = ((folder / name).read_bytes() for name in (MANIFEST, PREVIOUS))
        write_together({folder / MANIFEST: incoming, folder / PREVIOUS: outgoing})
    return previous.manifest


def readable_manifest(path: Path) -> Manifest | None:
    with suppress(FileNotFoundError, BundleError):
        return read_manifest(path)
    return None


def read_manifest(path: Path) -> Manifest:
    return _without_a_stale_certificate(parse_stored(path.read_bytes(), Manifest, path), path)


def _without_a_stale_certificate(manifest: Manifest, path: Path) -> Manifest:
    if manifest.certificate and (changed := manifest.differences_from(manifest.certificate)):
        log.warning(
            "The certificate in %s is dropped: the %s changed. `dfbnet calibrate` makes a new one",
            path,
            " and ".join(changed),
        )
        return manifest.model_copy(update={"certificate": None})
    return manifest
