"""Text that users write by hand or save from a spreadsheet."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

from dfbnet.engines.errors import DfbnetError

TableRows: TypeAlias = list[list[str]]
T = TypeVar("T")

# Spreadsheets write semicolons wherever the comma is the decimal mark.
_DELIMITERS = ",\t;"


def read_text(path: Path) -> str:
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := path.read_text("utf-8-sig")):
            return text
    raise DfbnetError(f"{path} is not UTF-8 text; save it as UTF-8")


def normalise_spaces(name: str) -> str:
    """Text pasted from a page has no-break spaces, which no folder's name would match."""
    return " ".join(name.split())


def rows_of(text: str, delimiter: str, quoting: Literal[0, 3] = csv.QUOTE_MINIMAL) -> TableRows:
    """The rows, without empty rows or trailing empty cells. May raise `csv.Error`."""
    lines = (line.rstrip(" \r\n") + "\n" for line in io.StringIO(text))
    rows = []
    for cells in csv.reader(
        lines, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting
    ):
        row = list(map(normalise_spaces, cells))
        while row and not row[-1]:
            row.pop()
        rows += [row] * bool(row)
    return rows


def readings(text: str) -> Iterator[tuple[str, TableRows]]:
    """The rows by each delimiter that parses. The one that comes first in the text is first."""
    for delimiter in sorted(_DELIMITERS, key=lambda mark: (text + _DELIMITERS).index(mark)):
        with suppress(csv.Error):
            yield delimiter, rows_of(text, delimiter)


def read_table(path: Path, interpret: Callable[[TableRows], T]) -> T:
    """For a table that `interpret` can check: it refuses the rows of a wrong delimiter."""
    problems = []
    for _, rows in readings(read_text(path)):
        try:
            return interpret(rows)
        except DfbnetError as error:
            problems.append(error)
    raise problems[0] if problems else DfbnetError(f"{path} is not valid CSV; check its quotes")
