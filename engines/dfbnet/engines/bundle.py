"""A bundle on disk."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dfbnet.engines.errors import BundleError
from dfbnet.engines.files import sha256_of, write_atomically
from dfbnet.engines.manifest import Manifest, StoredFile
from dfbnet.engines.stored import parse_stored

MANIFEST = "manifest.json"
ENGINES = "engines"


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
        bundle = cls(Path(folder), parse_stored(path.read_bytes(), Manifest, path))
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
