"""Resolving a source's name, and listing its files."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Literal

from msgspec.structs import replace

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError, ImageError
from dfbnet.engines.images.folders import change_mark, local_file, walk
from dfbnet.engines.images.source_file import (
    RETRY,
    Kind,
    SourceFile,
    begins_as_archive,
    begins_as_image,
    is_hidden,
    kind_of,
)
from dfbnet.engines.sources.path_lists import listed_paths
from dfbnet.engines.terminal import printable

# WebDataset's way to name its shards.
_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")
_LISTS = (".txt", ".lst", ".list")


class MissingSourceError(DfbnetError):
    pass


@dataclass(frozen=True)
class SkippedFiles:
    """By reason: how many, and the first one's name."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, reason: str) -> None:
        if reason not in self.counts:
            self.examples[reason] = printable(storage.redacted(name))
        self.counts[reason] = self.counts.get(reason, 0) + 1

    def __str__(self) -> str:
        found = (f"{n:,} ({why}, such as {self.examples[why]})" for why, n in self.counts.items())
        return "; ".join(found) or "0"


@dataclass(frozen=True)
class Source:
    kind: Literal["folder", "list", "file"]
    file: SourceFile

    @property
    def is_remote(self) -> bool:
        return storage.is_url(self.file.location)

    def files(self) -> Iterator[SourceFile]:
        """Every file, including skipped ones, in no particular order. An archive is one file."""
        try:
            if self.kind == "file":
                yield self.file
            elif self.kind == "list":
                yield from map(_listed, listed_paths(self.file))
            elif self.is_remote:
                yield from _objects_under(self.file.location)
            else:
                yield from walk(Path(self.file.name))
        except OSError as error:
            raise DfbnetError(f"cannot list {self.file}: {storage.reason(error)}") from error


def find_sources(given: str | os.PathLike[str]) -> list[Source]:
    """One source, unless `given` is a pattern with `*` or a range such as `{000..099}`."""
    name = os.fspath(given)
    try:
        try:
            return [_source(name)]
        # A server may refuse a name that it does not have.
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            if sources := _matching(name):
                return sources
            if isinstance(error, PermissionError):
                raise
    except OSError as error:
        unread = storage.redacted(str(error.filename or name))
        raise DfbnetError(f"cannot read {unread}: {storage.reason(error)}") from error
    raise MissingSourceError(f"{storage.redacted(name)} does not exist")


def _matching(pattern: str) -> list[Source]:
    if span := _RANGE.search(pattern):
        numbers = (str(n).zfill(len(span[1])) for n in range(int(span[1]), int(span[2]) + 1))
        names = (_RANGE.sub(number, pattern, count=1) for number in numbers)
        with ThreadPoolExecutor(storage.REQUESTS_AT_ONCE) as pool:
            return [source for found in pool.map(find_sources, names) for source in found]
    if "*" not in storage.without_query(pattern):
        return []
    if storage.is_url(pattern):
        found = storage.urls_matching(pattern)
        return [_source(name, found[name]) for name in _outermost(found)]
    return list(map(_source, _outermost(_paths_matching(pattern))))


def _outermost(names: Iterable[str]) -> list[str]:
    """`**` matches a folder and what it holds, which would then be listed twice."""
    by_path = {PurePath(name): name for name in names}
    return sorted(name for path, name in by_path.items() if by_path.keys().isdisjoint(path.parents))


def _paths_matching(pattern: str) -> list[str]:
    """glob silently skips a folder that it cannot read, so each folder is tried first."""
    for part in (Path(pattern), *Path(pattern).parents):
        for folder in map(Path, glob.glob(str(part.parent), recursive=True)):  # noqa: PTH207
            if folder.name == "lost+found":
                continue
            with suppress(FileNotFoundError, NotADirectoryError):
                if glob.has_magic(part.name):
                    os.scandir(folder).close()
                else:
                    (folder / part.name).lstat()
    return glob.glob(pattern, recursive=True)  # noqa: PTH207, as it may be absolute.


def _source(name: str, details: storage.Details | None = None) -> Source:
    if storage.is_url(name):
        # An HTTP server's listing gives only names.
        if not details or details["size"] is None:
            details = storage.details_of(name)
        is_folder, size = details["type"] == "directory", details["size"]
        name = location = name.rstrip("/") if is_folder else name
        stamp = _stamp(details)
    else:
        status = (path := Path(name)).stat()
        is_folder, stamp = stat.S_ISDIR(status.st_mode), f"{status.st_size} {change_mark(status)}"
        if not (is_folder or stat.S_ISREG(status.st_mode)):
            # A pipe can be read only once, and only by this process.
            return _by_content(SourceFile(name, name, content=path.read_bytes()))
        whole = path.resolve() if is_folder else path.parent.resolve() / path.name
        name, location, size = str(path), str(whole), status.st_size
    if is_folder:
        return Source("folder", SourceFile(name, location))
    # A file that the user names is never skipped: if it is unusable, it fails as an image.
    file = SourceFile(name, location, "image", size, stamp)
    if storage.without_query(name).lower().endswith(_LISTS):
        return Source("list", file)
    return _by_content(file) if kind_of(name) == "unknown" else _single_file(file, kind_of(name))


def _by_content(file: SourceFile) -> Source:
    head = file.head()
    if begins_as_archive(head) and file.content is None:
        return _single_file(file, "archive")
    is_text = head and b"\0" not in head and not begins_as_image(head)
    return Source("list", file) if is_text else _single_file(file, "image")


def _single_file(file: SourceFile, kind: Kind) -> Source:
    return Source("file", replace(file, kind=kind) if kind == "archive" else file)


def _stamp(details: storage.Details) -> str:
    """A size alone does not show that a file is still the same."""
    return f"{details['size']} {mark}" if (mark := storage.change_mark(details)) else RETRY


def _objects_under(url: str) -> Iterator[SourceFile]:
    for path, details in storage.files_under(url):
        name = f"{url}/{path}"
        if is_hidden(path):
            yield SourceFile.skipped(name, "hidden")
        else:
            yield SourceFile.found(name, name, details["size"], storage.change_mark(details))


def _listed(name: str) -> SourceFile:
    if not storage.is_url(name):
        return local_file(name, os.path.abspath(name))  # noqa: PTH100, for speed.
    # An image is not worth a request of its own, but a shard may have been replaced.
    if kind_of(name) != "archive":
        return SourceFile.found(name, name, None)
    try:
        details = storage.details_of(name)
    except (OSError, ImageError) as error:
        # Reading will give the reason. A shard that was labelled and then deleted is no failure.
        return SourceFile(
            name, name, "archive", stamp="" if isinstance(error, FileNotFoundError) else RETRY
        )
    return SourceFile(name, name, "archive", details["size"], _stamp(details))
