"""A text file with a path or a URL on each line."""

import io
import os
from collections.abc import Iterator
from itertools import chain, islice

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.source_file import SourceFile

_MAX_LINE = 8192
# How many lines decide where relative paths start.
_FIRST_LINES = 100


def listed_paths(file: SourceFile) -> Iterator[str]:
    """Relative paths start at the list's folder, unless more of them exist from the current one."""
    lines = _lines(file)
    first = list(islice(lines, _FIRST_LINES))
    folder = os.path.dirname(storage.without_query(file.name))  # noqa: PTH120, for a URL.
    if not storage.is_url(folder) and _existing(first, "") > _existing(first, folder):
        folder = ""
    return (_from(folder, line) for line in chain(first, lines))


def _from(folder: str, line: str) -> str:
    if storage.is_url(line):
        return line
    if storage.is_url(folder):
        return f"{folder}/{os.path.normpath(line)}"
    return os.path.normpath(os.path.join(folder, line))  # noqa: PTH118, for speed.


def _existing(lines: list[str], folder: str) -> int:
    return sum(map(os.path.exists, (_from(folder, line) for line in lines)))


def _lines(file: SourceFile) -> Iterator[str]:
    # A file's name need not be UTF-8, and `find` writes it as it is.
    piped = file.content
    stream = io.BytesIO(piped) if isinstance(piped, bytes) else storage.open_location(file.location)
    with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text, storage.as_os_errors():
        while line := text.readline(_MAX_LINE):
            if "\0" in line:
                raise DfbnetError(
                    f"{file} is not UTF-8 text; save it as UTF-8, a path on each line"
                )
            if len(line) == _MAX_LINE:
                raise DfbnetError(f"{file} has a line too long for a path; write one on each line")
            line = line.strip()
            # As spreadsheets and "Copy as path" write them.
            if line := line[1:-1] if line.startswith('"') and line.endswith('"') else line:
                yield os.fsdecode(line.encode(errors="surrogateescape"))
