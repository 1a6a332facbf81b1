"""The rows of a CSV, JSON or JSON Lines file, one at a time."""

import codecs
import csv
import io
import json
from collections.abc import Iterator
from itertools import chain

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.sources.compression import decompressed
from dfbnet.engines.sources.path_lists import count_paths
from dfbnet.engines.sources.table_rows import TableRow

# The column of a list that has only paths, which then has nothing to add to the output.
BARE_PATH = ""

_MAX_LINE = 16 << 20


def text_rows(file: SourceFile, suffix: str) -> Iterator[TableRow]:
    with storage.as_os_errors(), storage.open_location(file.location) as stream:
        plain = decompressed(stream)
        if plain.peek().startswith(codecs.BOM_UTF8):
            plain.read(len(codecs.BOM_UTF8))
        try:
            if suffix == "json":
                yield from map(_as_row, _json_items(file, plain))
            elif suffix in ("jsonl", "ndjson"):
                yield from map(_as_row, _json_lines(file, _lines(file, plain)))
            else:
                yield from _csv_rows(file, _lines(file, plain))
        except UnicodeError:
            raise DfbnetError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def _lines(file: SourceFile, stream: io.BufferedReader) -> Iterator[str]:
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    while line := text.readline(_MAX_LINE):
        if "\0" in line:
            raise UnicodeError
        if len(line) == _MAX_LINE:
            raise DfbnetError(f"{file} has a line of over {_MAX_LINE >> 20} MiB")
        yield line


def _csv_rows(file: SourceFile, lines: Iterator[str]) -> Iterator[TableRow]:
    first = next((line for line in lines if line.strip()), "")
    # A caption may hold commas, but hardly a tab. Semicolons go with the decimal comma.
    delimiter = "\t" if "\t" in first else max(",;", key=first.count)
    csv.field_size_limit(max(_MAX_LINE, csv.field_size_limit()))
    reader = csv.reader(
        chain([first], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        header = next(reader, [])
        is_a_row = count_paths(file, [cell.strip() for cell in header]) > 0
        # A spreadsheet fills a title's line with empty cells, and may end every line with one.
        while header and not (is_a_row or header[-1].strip()):
            header.pop()
        names = _column_names([""] * len(header) if is_a_row else header)
        names = [BARE_PATH] if is_a_row and len(header) == 1 else names
        for cells in chain([header] * is_a_row, reader):
            if any(cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the first line {len(names)}")
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quote that began a cell has joined several rows")
            if any(map(str.strip, cells)):
                yield dict.fromkeys(names) | dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise DfbnetError(
            f"line {reader.line_num} of {file} is not valid CSV ({error}); check its quotes, and "
            "that only one line of header is above the rows"
        ) from error


def _column_names(header: list[str]) -> list[str]:
    """A column with no name, or with an earlier one's, is named for its place."""
    names: dict[str, None] = {}
    for place, name in enumerate(map(str.strip, header), start=1):
        while not name or name in names:
            name = f"{name or 'column'}_{place}"
        names[name] = None
    return [*names]


def _json_lines(file: SourceFile, lines: Iterator[str]) -> Iterator[object]:
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                yield json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DfbnetError(f"line {number} of {file} is not valid JSON: {error}") from error


def _json_items(file: SourceFile, stream: io.BufferedReader) -> Iterator[object]:
    """The items of a list, or of the `images` of an object, as in COCO's files."""
    import ijson

    prefix = "images.item" if stream.peek().lstrip().startswith(b"{") else "item"
    advice = "Write a list of paths or of objects, or JSON Lines with the suffix .jsonl"
    has_items = False
    try:
        for item in ijson.items(stream, prefix):
            has_items = True
            yield item
    except ijson.JSONError as error:
        raise DfbnetError(f"{file} is not valid JSON ({first_line(error)}). {advice}") from error
    if not has_items:
        # Such as a photo's sidecar, which a shell's `*` names too.
        raise Skipped("JSON with no list of paths or of objects")


def _as_row(item: object) -> TableRow:
    if isinstance(item, list):
        return dict(zip(_column_names([""] * len(item)), item, strict=True))
    return item if isinstance(item, dict) else {BARE_PATH: item}
