"""Finding images in folders, and the classes that the folders name."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images import SUFFIXES


def find_images(folder: Path) -> list[Path]:
    """Every image under a folder, in a fixed order, without hidden and stray files."""
    if not folder.is_dir():
        raise DfbnetError(f"{folder} is not a folder")
    found: list[Path] = []
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        # Data sets are often assembled from links, and a link can lead back up.
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(filter(_is_visible, folders))
        paths = (Path(parent, name) for name in sorted(filter(_is_visible, files)))
        found += (path for path in paths if path.suffix.lower() in SUFFIXES)
    if not found:
        raise DfbnetError(f"{folder} holds no images")
    return found


def class_folders(folder: Path, images: Sequence[Path]) -> list[str] | None:
    """The top-level folder of each image, or None if the images lie loose."""
    parts = [image.relative_to(folder).parts for image in images]
    loose = [image for image, path in zip(images, parts, strict=True) if len(path) == 1]
    if len(loose) == len(images):
        return None
    if loose:
        raise DfbnetError(f"{loose[0]} lies beside the class folders; move it into one")
    return [path[0] for path in parts]


def match_labels(names: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Class ids for folder names. The match is by name, in any letter case, never by position."""
    ids = {label.casefold(): index for index, label in enumerate(labels)}
    exact = {label: index for index, label in enumerate(labels)}
    for name in dict.fromkeys(names):
        if name not in exact and name.casefold() not in ids:
            near = difflib.get_close_matches(name.casefold(), labels, n=3, cutoff=0.3)
            hint = f"; the nearest are {', '.join(near)}" if near else ""
            raise DfbnetError(f"the folder {name!r} matches no label of the model{hint}")
    return [exact[name] if name in exact else ids[name.casefold()] for name in names]


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
