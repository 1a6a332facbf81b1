"""Finding images in folders, and the classes that the folders name."""

import difflib
import errno
import heapq
import logging
import os
import stat
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePath

from dfbnet.engines.errors import DfbnetError, ImageError, UnreadableError
from dfbnet.engines.images.lookalikes import reason_to_skip
from dfbnet.engines.images.source_file import (
    RETRY,
    Skipped,
    SourceFile,
    kind_of,
    require_image,
)

log = logging.getLogger(__name__)

_SORTED_AT_ONCE = 2**17
# Past both limits, the remaining images may no longer be representative.
_MAX_SKIPPED, _MAX_SKIPPED_SHARE = 20, 0.1
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def find_images(folder: Path) -> list[Path]:
    """Every image under a folder, in a fixed order. Raises if any could be missed."""
    if not folder.is_dir():
        raise DfbnetError(f"{folder} is not a folder")
    found = []
    for file in walk(folder):
        if file.kind == "archive":
            raise UnreadableError(f"{file} is an archive; unpack it, or move it out of {folder}")
        if may_be_image(file):
            found.append(Path(file.name))
    if not found:
        raise DfbnetError(f"{folder} holds no images")
    return sorted(found, key=in_order)


def in_order(path: PurePath) -> tuple[tuple[str, ...], str]:
    return path.parent.parts, path.name


def may_be_image(file: SourceFile) -> bool:
    """Raises for a folder that cannot be listed. A file that cannot be read may be an image."""
    if isinstance(file.content, UnreadableError):
        raise left_out(file, file.content)
    if file.kind != "unknown":
        return file.kind == "image"
    try:
        require_image(file.head())
    except ImageError as error:
        return not isinstance(error, Skipped)
    return True


def left_out(file: object, error: UnreadableError) -> UnreadableError:
    """The error that stops a command when part of its sample or data set cannot be read."""
    cause = str(error) if str(file) in str(error) else f"{file}: {error}"
    return UnreadableError(f"{cause}. Skipping it could bias the sample, so fix it or remove it")


def require_few_skipped(skipped: int, total: int) -> None:
    """For a sample or a data set. Each skipped image has already been logged with its cause."""
    if skipped > max(_MAX_SKIPPED, _MAX_SKIPPED_SHARE * total):
        raise DfbnetError(
            f"over {_MAX_SKIPPED_SHARE:.0%} of the {total:,} images had to be skipped, so the "
            "rest may not be representative. Fix the causes that are logged, or remove those files"
        )


def walk(folder: Path) -> Iterator[SourceFile]:
    """Every file under a folder, including the skipped ones.

    Data sets are often assembled from links. A folder that can be reached in several ways belongs
    where it takes the fewest links, so a link from one class into another relabels nothing.
    """
    visited: dict[str, str] = {}
    pending = [(0, 0, str(folder), str(folder.resolve()))]
    while pending:
        links, depth, parent, location = heapq.heappop(pending)
        if (first := visited.setdefault(location, parent)) != parent:
            log.warning("Skipped %s, which is the same folder as %s", parent, first)
            yield SourceFile.skipped(parent, "a folder that was reached already")
            continue
        prefix, inside = (
            "" if parent == os.curdir else _with_separator(parent),
            _with_separator(location),
        )
        try:
            for entry in _mostly_sorted(parent):
                name, where = prefix + entry, inside + entry
                # A folder such as `2024.raw` has only the suffix of a raw file.
                if (reason := reason_to_skip(entry)) and (
                    reason_to_skip(f"{entry}/") or not os.path.isdir(where)  # noqa: PTH112
                ):
                    yield SourceFile.skipped(name, reason)
                elif (file := local_file(name, where)).content and os.path.isdir(where):  # noqa: PTH112
                    is_link = Path(where).is_symlink()
                    where = os.path.realpath(where) if is_link else where
                    heapq.heappush(pending, (links + is_link, depth + 1, name, where))
                else:
                    yield file
        except OSError as error:
            # Every ext4 volume has one, which only root may list.
            if Path(parent).name == "lost+found":
                yield SourceFile.skipped(parent, "hidden")
            else:
                yield SourceFile.unlisted_folder(parent, location, error)


def _mostly_sorted(folder: str) -> Iterator[str]:
    """A disk lists names in hash order, but reads files faster in the order they were written."""
    with os.scandir(Path(folder)) as entries:
        while some := sorted(entry.name for entry in islice(entries, _SORTED_AT_ONCE)):
            yield from some


def local_file(name: str, location: str) -> SourceFile:
    try:
        status = os.stat(location)  # noqa: PTH116, for speed.
    except OSError as error:
        return _unreachable(name, location, error)
    if stat.S_ISREG(status.st_mode):
        return SourceFile.found(name, location, status.st_size, change_mark(status))
    if stat.S_ISDIR(status.st_mode):
        return SourceFile.skipped(name, "a folder")
    # Reading a pipe or a device would block.
    log.warning("Skipped %s, which is not a regular file", name)
    return SourceFile.skipped(name, "not a regular file")


def _unreachable(name: str, location: str, error: OSError) -> SourceFile:
    """A file that `stat` fails on counts as an unreadable image, if it could be one."""
    kind = kind_of(name)
    if error.errno in _ABSENT or kind == "other":
        if kind == "unknown" and os.path.islink(location):  # noqa: PTH114
            return SourceFile.skipped(name, "a broken link")
        return SourceFile.found(name, location, None)
    # It may be a folder, and hide any number of files.
    if kind == "unknown":
        return SourceFile.unlisted_folder(name, location, error)
    return SourceFile(name, location, kind, stamp=RETRY)


def change_mark(status: os.stat_result) -> str:
    """Includes ctime, since `cp -p`, rsync and tar preserve mtime."""
    return f"{status.st_mtime_ns} {status.st_ctime_ns}"


def _with_separator(folder: str) -> str:
    return folder.rstrip(os.sep) + os.sep


def class_folders(folder: PurePath, images: Sequence[PurePath]) -> list[str] | None:
    """The top-level folder of each image, or None if there are no class folders."""
    parts = [image.relative_to(folder).parts for image in images]
    loose = [image for image, path in zip(images, parts, strict=True) if len(path) == 1]
    if len(loose) == len(images):
        return None
    if loose:
        raise DfbnetError(f"{loose[0]} is outside the class folders; move it into one")
    names = [path[0] for path in parts]
    for name in dict.fromkeys(names):
        if name.encode(errors="replace").decode() != name:
            raise DfbnetError(f"the name of the folder {folder / name} is not UTF-8; rename it")
    return names


def match_labels(
    names: Sequence[str], labels: Sequence[str], aliases: Sequence[str] = (), kind: str = "folder"
) -> list[int]:
    """Class ids for names of some `kind`. Matching ignores case, and is never by position."""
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
