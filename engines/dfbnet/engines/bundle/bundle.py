"""A bundle on disk."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.files import sha256_of, write_atomically
from dfbnet.engines.bundle.manifest import Manifest, StoredFile
from dfbnet.engines.bundle.versioning import parse_stored
from dfbnet.engines.errors import BundleError

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
ENGINES = "engines"
# Held by whoever writes to a bundle. Readers need none, as every change is atomic.
LOCK = ".lock"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """Reads the manifest, and checks every file against its hash."""
        path = Path(folder, MANIFEST)
        if not path.is_file():
            raise BundleError(
                f"{folder} is not a bundle, which is a folder with a {MANIFEST}; "
                "`export-engines` makes one from a checkpoint"
            )
        bundle = cls(Path(folder), read_manifest(path))
        for file in bundle.manifest.files:
            if not bundle.path(file).is_file():
                raise BundleError(f"{bundle.path(file)} is missing; export the bundle again")
            if sha256_of(bundle.path(file)) != file.sha256:
                raise BundleError(f"{bundle.path(file)} is damaged; export the bundle again")
        return bundle

    def path(self, file: StoredFile) -> Path:
        return self.folder / file.name

    def write_manifest(self) -> None:
        text = self.manifest.model_dump_json(indent=2) + "\n"
        write_atomically(self.folder / MANIFEST, text.encode())

    def set_defaults(self, thresholds: tuple[float, ...], certificate: Certificate | None) -> None:
        with FileLock(self.folder / LOCK):
            current = read_manifest(self.folder / MANIFEST)
            if current.segments != self.manifest.segments:
                raise BundleError(f"{self.folder} was exported anew meanwhile; calibrate it again")
            changes = {"thresholds": thresholds, "certificate": certificate}
            Bundle(self.folder, current.model_copy(update=changes)).write_manifest()


def read_manifest(path: Path) -> Manifest:
    manifest = parse_stored(path.read_bytes(), Manifest, path)
    if manifest.certificate and (changed := manifest.differences_from(manifest.certificate)):
        log.warning(
            "The certificate in %s is dropped: the %s changed. `dfbnet calibrate` makes a new one",
            path,
            " and ".join(changed),
        )
        return manifest.model_copy(update={"certificate": None})
    return manifest
