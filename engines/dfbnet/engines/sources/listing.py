"""Resolving a source's name, and listing its files."""

import os
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from msgspec.structs import replace

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import change_mark, walk
from dfbnet.engines.images.formats import begins_as_image
from dfbnet.engines.images.lookalikes import lookalike, lookalike_or_snapshot, reason_to_skip
from dfbnet.engines.images.source_file import (
    NOT_AN_IMAGE,
    RETRY,
    SourceFile,
    begins_as_archive,
    is_parquet,
    kind_of,
    remote_stamp,
)
from dfbnet.engines.sources.path_lists import listed_files, text_entries
from dfbnet.engines.sources.patterns import expand_braces, matched_part, wildcard_matches
from dfbnet.engines.sources.tables import table_files, table_format
from dfbnet.engines.sources.zip_files import ZIP_SIGNATURES
from dfbnet.engines.terminal import printable

SourceName: TypeAlias = str | os.PathLike[str]

_LISTS = (".txt", ".lst", ".list")


class MissingSourceError(DfbnetError):
    pass


@dataclass(frozen=True)
class WithColumn(os.PathLike[str]):
    """A source's name, together with `--column` for any tables that it stands for."""

    name: str
    column: str | None

    def __fspath__(self) -> str:
        return self.name

    __str__ = __fspath__


@dataclass(frozen=True)
class SkippedFiles:
    """By reason: how many, and the first one's name."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, reason: str) -> None:
        if reason not in self.counts:
            self.examples[reason] = printable(storage.redacted(name))
        self.counts[reason] = self.counts.get(reason, 0) + 1

    def no_images_in(self, sources: object) -> DfbnetError:
        return DfbnetError(f"{sources} holds no images" + f". Skipped: {self}" * bool(self.counts))

    def __str__(self) -> str:
        found = (f"{n:,} ({why}, such as {self.examples[why]})" for why, n in self.counts.items())
        return "; ".join(found) or "0"


@dataclass(frozen=True)
class Source:
    kind: Literal["folder", "list", "table", "file"]
    file: SourceFile
    column: str | None = None

    @property
    def is_remote(self) -> bool:
        return storage.is_url(self.file.location)

    def files(self) -> Iterator[SourceFile]:
        """Every file, including skipped ones, in no particular order. An archive is one file."""
        try:
            yield from map(self._stamped, self._files()) if self.column else self._files()
        except OSError as error:
            raise DfbnetError(f"cannot list {self.file}: {storage.reason(error)}") from error

    def _files(self) -> Iterator[SourceFile]:
        if self.kind == "file":
            return iter([self.file])
        if self.kind == "list":
            return listed_files(self.file, text_entries(self.file))
        if self.kind == "table":
            return table_files(self.file, self.column)
        return _objects_under(self.file.location) if self.is_remote else walk(Path(self.file.name))

    def _stamped(self, file: SourceFile) -> SourceFile:
        """Another column has other images, so a job must read such a table again."""
        if file.kind == "archive" and is_parquet(file.name) and file.stamp not in ("", RETRY):
            return replace(file, stamp=f"{file.stamp} {self.column!a}")
        return file


def column_of(source: SourceName) -> str | None:
    return source.column if isinstance(source, WithColumn) else None


def find_sources(given: SourceName) -> list[Source]:
    """One source, unless `given` is a pattern with `*`, or with braces such as `{000..099}`."""
    return [Source(item.kind, item.file, column_of(given)) for item in _sources(os.fspath(given))]


def _sources(name: str) -> list[Source]:
    try:
        try:
            # A shell's `*` names such files too.
            return [_unless_lookalike(_source(name), name, lookalike)]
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
    if not (names := expand_braces(pattern)):
        return [_match(pattern, *item) for item in wildcard_matches(pattern).items()]
    sources, at_once = [], storage.REQUESTS_AT_ONCE
    with ThreadPoolExecutor(at_once) as pool:
        # A few at a time, so that a missing name ends a long range early.
        for start in range(0, len(names), 8 * at_once):
            for found in pool.map(_sources, names[start : start + 8 * at_once]):
                sources += found
    return sources


def _match(pattern: str, name: str, details: storage.Details | None) -> Source:
    source = _unless_lookalike(
        _source(name, details), matched_part(pattern, name), lookalike_or_snapshot
    )
    if source.kind != "table" or table_format(pattern):
        return source
    # As in a folder, where a table is likelier to describe the images than to list others.
    if is_parquet(name):
        return Source("file", replace(source.file, kind="archive"))
    return Source("file", SourceFile.skipped(name, NOT_AN_IMAGE))


def _unless_lookalike(source: Source, path: str, why: Callable[[str], str | None]) -> Source:
    path = path.partition("?")[0] if source.is_remote else path
    if reason := why(f"{path}/" if source.kind == "folder" else path):
        return Source("file", SourceFile.skipped(source.file.name, reason))
    return source


def _source(name: str, details: storage.Details | None = None) -> Source:
    if storage.is_url(name):
        # An HTTP server's listing gives only names.
        if not details or details["size"] is None:
            details = storage.details_of(name)
        is_folder, size = details["type"] == "directory", details["size"]
        name = location = name.rstrip("/") if is_folder else name
        stamp = remote_stamp(details)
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
    # If a file that the user names is unusable, it fails as an image.
    file, path_only = SourceFile(name, location, "image", size, stamp), storage.without_query(name)
    if path_only.lower().endswith(_LISTS):
        return Source("list", file)
    if table_format(name):
        return Source("table", file)
    if (kind := kind_of(name)) == "unknown":
        return _by_content(file)
    return Source("file", replace(file, kind=kind) if kind == "archive" else file)


def _by_content(file: SourceFile) -> Source:
    head = file.head()
    if (begins_as_archive(head) or head.startswith(ZIP_SIGNATURES)) and file.content is None:
        return Source("file", replace(file, kind="archive"))
    is_text = head and b"\0" not in head and not begins_as_image(head)
    return Source("list" if is_text else "file", file)


def _objects_under(url: str) -> Iterator[SourceFile]:
    for path, details in storage.files_under(url):
        name = f"{url}/{path}"
        if reason := reason_to_skip(path):
            yield SourceFile.skipped(name, reason)
        else:
            yield SourceFile.found(name, name, details["size"], storage.change_mark(details))
