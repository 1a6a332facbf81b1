"""Which files in a bundle's folder are dfbnet's. The user may keep others there."""

import re
from collections.abc import Iterable
from pathlib import Path

from dfbnet.engines.bundle.bundle import ENGINES, MANIFEST, previous_manifest, readable_manifest
from dfbnet.engines.bundle.ownership import recorded_files

# As `EngineCache` names them: the graph's stem, the GPU's architecture, and a key.
_ENGINE = re.compile(r"(.+)\.\w+\.[0-9a-f]{16}\.(plan|kernels)(\.sha256)?")


def files_in_use(folder: Path) -> set[str]:
    """The names of the files that the current version and the previous one need."""
    manifests = map(readable_manifest, (folder / MANIFEST, previous_manifest(folder)))
    return {file.name for manifest in filter(None, manifests) for file in manifest.files}


def own_files(folder: Path) -> set[str]:
    """The files in use, and those left by older versions and killed exports."""
    # Bare names only, so that an edited record cannot point outside its bundle.
    return files_in_use(folder) | {n for n in recorded_files(folder) if Path(n).name == n}


def engines_built_from(folder: Path, names: Iterable[str]) -> list[Path]:
    stems = {Path(name).stem for name in names}
    matches = ((path, _ENGINE.fullmatch(path.name)) for path in folder.glob(f"{ENGINES}/*"))
    return [path for path, match in matches if match and match[1] in stems]
