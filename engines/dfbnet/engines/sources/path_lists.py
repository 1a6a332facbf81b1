"""The files that a list or a table names, and the text file with a path or a URL on each line."""

import io
import os
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from msgspec.structs import replace

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError, ImageError
from dfbnet.engines.images.folders import local_file
from dfbnet.engines.images.lookalikes import lookalike
from dfbnet.engines.images.source_file import RETRY, SourceFile, kind_of, remote_stamp
from dfbnet.engines.sources.table_rows import NO_IMAGE

_MAX_LINE = 8192
# How many entries decide where relative paths start.
_FIRST_ENTRIES = 100


class Entry(NamedTuple):
    # As it is written. Empty for a row with none.
    path: str
    # As in `SourceFile`.
    extra: bytes | None = None
    label: str | None = None


def listed_files(listing: SourceFile, entries: Iterator[Entry]) -> Iterator[SourceFile]:
    """Relative paths start at the list's folder, unless more of them exist from the current one."""
    first = list(islice(entries, _FIRST_ENTRIES))
    counts = _count_existing(listing, [item.path for item in first])
    folder = max(counts, key=counts.__getitem__)
    for number, (path, extra, label) in enumerate(chain(first, entries), start=1):
        if not path or "\0" in path:
            yield SourceFile.skipped(f"row {number} of {listing}", NO_IMAGE)
        elif reason := lookalike(storage.without_query(path).replace("\\", "/")):
            yield SourceFile.skipped(path, reason)
        elif (file := _file_at(folder, path)).kind == "archive" or not extra:
            yield file
        else:
            yield replace(file, extra=extra, label=label)


def count_paths(listing: SourceFile, values: Sequence[str]) -> int:
    """How many are URLs, have the suffix of an image or an archive, or exist."""
    unclear = [
        value
        for value in values
        if not storage.is_url(value) and kind_of(value) not in ("image", "archive")
    ]
    return len(values) - len(unclear) + max(_count_existing(listing, unclear).values())


def _count_existing(listing: SourceFile, paths: Sequence[str]) -> dict[str, int]:
    """For each folder that they may start at, the list's own first: how many are local files."""
    folder = os.path.dirname(storage.without_query(listing.name))  # noqa: PTH120, for a URL.
    if storage.is_url(folder):
        return {folder: 0}
    return {
        start: sum(os.path.isfile(as_on_disk(start, path)) for path in paths)  # noqa: PTH113
        for start in (folder, "")
    }


def as_on_disk(folder: str, path: str) -> str:
    """A list from Windows has backslashes, and one from macOS may have accents set apart."""
    written = os.path.normpath(os.path.join(folder, path))  # noqa: PTH118, for speed.
    if (path.isascii() and "\\" not in path) or os.path.lexists(written):
        return written
    found = "/" if (path := path.replace("\\", "/")).startswith("/") else folder
    for part in path.split("/"):
        forms = (part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part))
        places = [os.path.join(found, form) for form in forms]  # noqa: PTH118
        found = next(filter(os.path.lexists, places), places[0])
    return os.path.normpath(found)


def _file_at(folder: str, path: str) -> SourceFile:
    if storage.is_url(path):
        return _remote_file(path)
    if storage.is_url(folder):
        return _remote_file(f"{folder}/" + os.path.normpath(path.replace("\\", "/")))
    return local_file(name := as_on_disk(folder, path), os.path.abspath(name))  # noqa: PTH100


def _remote_file(url: str) -> SourceFile:
    # An image is not worth a request of its own, but a shard may have been replaced.
    if kind_of(url) != "archive":
        return SourceFile.found(url, url, None)
    try:
        details = storage.details_of(url)
    except (OSError, ImageError) as error:
        # Reading will give the reason. A shard that was labelled and then deleted is no failure.
        stamp = "" if isinstance(error, FileNotFoundError) else RETRY
        return SourceFile(url, url, "archive", stamp=stamp)
    return SourceFile(url, url, "archive", details["size"], remote_stamp(details))


def text_entries(file: SourceFile) -> Iterator[Entry]:
    # A file's name need not be UTF-8, and `find` writes it as it is.
    piped = file.content
    stream = io.BytesIO(piped) if isinstance(piped, bytes) else storage.open_location(file.location)
    with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text, storage.as_os_errors():
        while line := text.readline(_MAX_LINE):
            if "\0" in line:
                raise DfbnetError(
                    f"{file} is not UTF-8 text, and may be UTF-16; save it as UTF-8, a path on "
                    "each line"
                )
            if len(line) == _MAX_LINE:
                raise DfbnetError(f"{file} has a line too long for a path; write one on each line")
            line = line.strip()
            # As spreadsheets and "Copy as path" write them.
            if line := line[1:-1] if line.startswith('"') and line.endswith('"') else line:
                yield Entry(os.fsdecode(line.encode(errors="surrogateescape")))
