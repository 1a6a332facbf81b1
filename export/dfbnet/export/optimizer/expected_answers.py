"""The CSV file of `--expect`: the answers that the user's own pipeline gives."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import fold_name
from dfbnet.models.sources.label_files import normalise_spaces, read_text

_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image")
_LABEL_COLUMNS = ("label", "prediction", "class")


@dataclass(frozen=True)
class ExpectedAnswer:
    image: Path
    # More than one, where classes share a name.
    classes: tuple[int, ...]


def read_expectations(
    path: Path, data: Path, labels: Sequence[str], aliases: Sequence[str]
) -> list[ExpectedAnswer]:
    """Files are looked for under `data`, beside the CSV file, and in the current folder."""
    ids = defaultdict(list)
    for names in (labels, aliases):
        for index, name in enumerate(names):
            ids[fold_name(name)].append(index)

    def find(name: str) -> Path | None:
        places = (folder / name for folder in (data, path.parent, Path()))
        return next((place for place in places if place.is_file()), None)

    def classes_of(label: str) -> list[int]:
        by_number = [int(label)] if label.isdecimal() and int(label) < len(labels) else []
        return ids.get(fold_name(normalise_spaces(label))) or by_number

    rows, columns = _rows(path), (0, 1)
    if rows and not find(rows[0][0]) and not classes_of(rows[0][1]):
        header = [cell.casefold() for cell in rows.pop(0)]
        columns = (_column(header, _FILE_COLUMNS, 0), _column(header, _LABEL_COLUMNS, 1))
    expected = []
    for row in rows:
        name, label = (row[column] if column < len(row) else "" for column in columns)
        if not (image := find(name)):
            raise DfbnetError(f"{path} names {name!r}, which is neither under {data} nor beside it")
        # A label with commas, as ImageNet has them, that was written without quotes.
        if not (classes := classes_of(label) or classes_of(", ".join(row[columns[1] :]))):
            raise DfbnetError(
                f"{path} has the label {label!r}, and the model's are such as {labels[0]!r}; "
                "pass --labels, or write class numbers"
            )
        expected.append(ExpectedAnswer(image, tuple(classes)))
    if not expected:
        raise DfbnetError(f"{path} has no rows; write one of file,label for each image")
    return expected


def _rows(path: Path) -> list[list[str]]:
    text = read_text(path).strip()
    # Spreadsheets use semicolons wherever the comma is the decimal mark.
    delimiter = next((mark for mark in "\t;" if mark in text.partition("\n")[0]), ",")
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise DfbnetError(f"{path} is not valid CSV: {error}") from error
    if short := [row for row in rows if len(row) < 2]:
        raise DfbnetError(f"{path} has the row {short[0][0]!r}, and each must be file,label")
    return rows


def _column(header: list[str], names: Sequence[str], usual: int) -> int:
    return next((header.index(name) for name in names if name in header), usual)
