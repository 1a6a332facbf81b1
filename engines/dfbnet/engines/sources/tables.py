"""A table as a source: the files that it names, or itself if it has the images inside."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from msgspec.structs import replace

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.sources.parquet_files import ParquetTable
from dfbnet.engines.sources.path_lists import Entry, count_paths, listed_files
from dfbnet.engines.sources.table_rows import (
    TableRow,
    as_extra,
    as_label,
    choose_column,
    label_column,
)
from dfbnet.engines.sources.text_tables import BARE_PATH, text_rows

_SUFFIX = re.compile(r"\.(?:(csv|tsv|json|jsonl|ndjson)(?:\.(?:gz|bz2|xz))?|(parquet|xlsx?|ods))$")
# How many rows decide which column has the images.
_FIRST_ROWS = 100


def table_format(name: str) -> str | None:
    found = _SUFFIX.search(storage.without_query(name).lower())
    return found[1] or found[2] if found else None


def table_files(table: SourceFile, column: str | None) -> Iterator[SourceFile]:
    if (suffix := table_format(table.name) or "") in ("xls", "xlsx", "ods"):
        raise DfbnetError(f"{table} is a spreadsheet; save it as CSV")
    if suffix != "parquet":
        try:
            yield from _files_named(table, text_rows(table, suffix), column)
        except Skipped as reason:
            yield SourceFile.skipped(table.name, str(reason))
        return
    with storage.as_os_errors(), storage.open_location(table.location) as stream:
        parquet = ParquetTable(table, stream)
        images = parquet.image_columns
        # Images inside outrank paths, which mostly say where those came from.
        if images and (column in images or column not in parquet.extra_names):
            choose_column(table, images, images, column)
            yield replace(table, kind="archive")
        else:
            yield from _files_named(table, parquet.rows(), column, parquet.label_of)


def _files_named(
    table: SourceFile,
    rows: Iterator[TableRow],
    asked: str | None,
    label_of: Callable[[object], str | None] = as_label,
) -> Iterator[SourceFile]:
    if not (first := list(islice(rows, _FIRST_ROWS))):
        return
    columns = [*dict.fromkeys(name for row in first for name in row)]
    likely = columns if len(columns) == 1 else _path_columns(table, first, columns)
    column = choose_column(table, columns, likely, None if columns == [BARE_PATH] else asked)
    label = label_column(columns)

    def entry(row: TableRow) -> Entry:
        try:
            extra = None if column == BARE_PATH else as_extra(row)
        except (UnicodeError, RecursionError) as error:
            raise DfbnetError(f"{table} has a row that is not valid text: {error}") from error
        return Entry(_as_path(row.get(column)), extra, label_of(row.get(label)) if label else None)

    yield from listed_files(table, map(entry, chain(first, rows)))


def _path_columns(table: SourceFile, rows: Sequence[TableRow], columns: list[str]) -> list[str]:
    """Those in which most values are paths."""
    values = {name: [*filter(None, (_as_path(row.get(name)) for row in rows))] for name in columns}
    return [name for name, own in values.items() if 2 * count_paths(table, own) > len(own)]


def _as_path(value: object) -> str:
    match value:
        case str(path) | {"path": str(path)}:
            return path.strip()
        case int():
            return str(value)
    return ""
