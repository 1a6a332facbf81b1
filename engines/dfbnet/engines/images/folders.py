"""Finding images in folders, and the classes that the folders name."""

import difflib
import heapq
import logging
import os
import stat
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.card import ModelCard
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.decoding import SUFFIXES

log = logging.getLogger(__name__)


def labelled_images(
    folder: Path, card: ModelCard, no_labels: bool = False
) -> tuple[list[Path], NDArray[np.intp] | None]:
    """The images under a folder and, unless they lie loose, their class ids."""
    paths = find_images(folder)
    # One folder cannot say which tags an image has.
    no_labels |= card.task.is_multi_label
    try:
        names = None if no_labels else class_folders(folder, paths)
        if not names:
            return paths, None
        return paths, np.array(match_labels(names, card.labels, card.aliases), np.intp)
    except DfbnetError as error:
        raise DfbnetError(f"{error}. If the folders are not classes, pass --no-labels") from error


def find_images(folder: Path) -> list[Path]:
    """Every image under a folder, in a fixed order, without hidden and stray files.

    Data sets are often assembled from links. A folder that can be reached in several ways belongs
    where it takes the fewest links, so a link from one class into another relabels nothing.
    """
    if not folder.is_dir():
        raise DfbnetError(f"{folder} is not a folder")
    found: list[Path] = []
    visited: dict[Path, Path] = {}
    pending = [(0, 0, folder)]
    while pending:
        links, depth, parent = heapq.heappop(pending)
        if (first := visited.setdefault(parent.resolve(), parent)) != parent:
            log.warning("Skipped %s, which is %s again", parent, first)
            continue
        try:
            entries = [entry for entry in os.scandir(parent) if _is_visible(entry.name)]
        except OSError as error:
            log.warning("Skipped the folder %s: %s", parent, error.strerror)
            continue
        for entry in entries:
            path = parent / entry.name
            if os.path.isdir(entry):  # noqa: PTH112, as `Path` raises where this says no.
                heapq.heappush(pending, (links + entry.is_symlink(), depth + 1, path))
            elif path.suffix.lower() in SUFFIXES and not _would_block(path):
                found.append(path)
    if not found:
        raise DfbnetError(f"{folder} holds no images")
    return sorted(found, key=lambda path: (path.parent.parts, path.name))


def shuffled_images(folder: Path) -> list[Path]:
    """In a random order that is the same for every command."""
    paths = find_images(folder)
    return [paths[index] for index in np.random.default_rng(0).permutation(len(paths))]


def class_folders(folder: Path, images: Sequence[Path]) -> list[str] | None:
    """The top-level folder of each image, or None if the images lie loose."""
    parts = [image.relative_to(folder).parts for image in images]
    loose = [image for image, path in zip(images, parts, strict=True) if len(path) == 1]
    if len(loose) == len(images):
        return None
    if loose:
        raise DfbnetError(f"{loose[0]} lies beside the class folders; move it into one")
    names = [path[0] for path in parts]
    for name in dict.fromkeys(names):
        if name.encode(errors="replace").decode() != name:
            raise DfbnetError(f"the name of the folder {folder / name} is not UTF-8; rename it")
    return names


def match_labels(
    names: Sequence[str], labels: Sequence[str], aliases: Sequence[str] = (), kind: str = "folder"
) -> list[int]:
    """Class ids for names of some `kind`. The match is in any letter case, never by position."""
    by_alias = {fold_name(alias): index for index, alias in enumerate(aliases)}
    exact, folded = _if_unique(labels), _if_unique([*map(fold_name, labels)])
    ids = {}
    for name in dict.fromkeys(names):
        found = by_alias.get(fold_name(name), exact.get(name, folded.get(fold_name(name))))
        if found is None:
            raise _no_match(kind, name, labels)
        ids[name] = found
    return [ids[name] for name in names]


def _if_unique(names: Sequence[str]) -> dict[str, int]:
    uses = Counter(names)
    return {name: index for index, name in enumerate(names) if uses[name] == 1}


def _no_match(kind: str, name: str, labels: Sequence[str]) -> DfbnetError:
    folded = list(map(fold_name, labels))
    near = difflib.get_close_matches(fold_name(name), folded, n=3, cutoff=0.3)
    hints = [
        label for match in dict.fromkeys(near) for label in labels if fold_name(label) == match
    ]
    problem = "more than one label" if fold_name(name) in folded else "no label"
    return DfbnetError(
        f"the {kind} {name!r} matches {problem} of the model; "
        f"the nearest are {', '.join(hints or labels[:3])}"
    )


def fold_name(name: str) -> str:
    # macOS stores accents as separate characters.
    return unicodedata.normalize("NFC", name).casefold()


def _would_block(path: Path) -> bool:
    """A pipe or a device. A broken link is kept, to be counted among the unreadable images."""
    try:
        is_special = not stat.S_ISREG(path.stat().st_mode)
    except OSError:
        return False
    if is_special:
        log.warning("Skipped %s, which is not a regular file", path)
    return is_special


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
