"""A job's rows, as CSV, JSON Lines or Parquet."""

import csv
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from dfbnet.engines.bundle.card import ModelCard
from dfbnet.engines.errors import DfbnetError, missing_extra
from dfbnet.engines.jobs.outcomes import Answer
from dfbnet.engines.terminal import printable

Row: TypeAlias = dict[str, Any]

_COLUMNS = (
    "file",
    "label",
    "class_id",
    "confidence",
    "exit",
    "fused",
    "top",
    "tags",
    "version",
    "error",
)
# A spreadsheet would run a cell that begins with one.
_FORMULA_MARKS = ("=", "+", "-", "@")
# Controls, line breaks, marks that reverse text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Classes in one row group of Parquet, which is built in memory.
_GROUP_CLASSES = 100_000
_JSON = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Layout:
    card: ModelCard
    version: str
    top_k: int

    @property
    def columns(self) -> list[str]:
        return [name for name in _COLUMNS if name != "tags" or self.card.task.has_tags]

    def row(self, name: str, answer: Answer | None, error: str | None) -> Row:
        if answer is None:
            known = {
                "file": _unicode(name),
                "version": self.version,
                "error": _unicode(error or ""),
            }
            return dict.fromkeys(self.columns) | known
        top = self._listed(answer.classes, answer.probabilities)
        row = {
            "file": _unicode(name),
            "label": top[0]["label"],
            "class_id": answer.classes[0],
            "confidence": answer.probabilities[0],
            "exit": answer.exit,
            "fused": answer.fused,
            "top": top,
        }
        if self.card.task.has_tags:
            row["tags"] = self._listed(answer.tags, answer.tag_probabilities)
        row["version"], row["error"] = self.version, None
        return row

    def _listed(self, classes: list[int], probabilities: list[float]) -> list[Row]:
        labels = self.card.labels
        return [
            {"label": labels[class_id], "class_id": class_id, "probability": probability}
            for class_id, probability in zip(classes, probabilities, strict=True)
        ]


Writer: TypeAlias = Callable[[Path, Layout, Iterable[Row]], None]


def writer_for(out: str) -> Writer:
    writers = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}
    if (suffix := Path(out).suffix.lower()) not in writers:
        raise DfbnetError(f"--out must end in .csv, .jsonl or .parquet, and {out} does not")
    if suffix == ".parquet" and not find_spec("pyarrow"):
        raise missing_extra("Parquet", "parquet")
    return writers[suffix]


def csv_cells(row: Row, columns: Iterable[str]) -> list[object]:
    cells = []
    for column in columns:
        cell = row.get(column)
        if isinstance(cell, list):
            # As JSON, since a label may hold any separator.
            cell = _JSON([tag["label"] for tag in cell] if column == "tags" else cell).decode()
        if isinstance(cell, str):
            if not cell.isprintable():
                cell = _UNSAFE.sub(lambda found: printable(found[0]), cell)
            cell = f"'{cell}" if cell.lstrip().startswith(_FORMULA_MARKS) else cell
        cells.append(cell)
    return cells


def _write_csv(path: Path, layout: Layout, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(columns := layout.columns)
        table.writerows(csv_cells(row, columns) for row in rows)


def _write_json_lines(path: Path, _: Layout, rows: Iterable[Row]) -> None:
    with path.open("wb") as file:
        file.writelines(_JSON(row) + b"\n" for row in rows)


def _write_parquet(path: Path, layout: Layout, rows: Iterable[Row]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    text, whole, share = pa.string(), pa.int32(), pa.float32()
    listed = pa.list_(pa.struct({"label": text, "class_id": whole, "probability": share}))
    types = {"class_id": whole, "confidence": share, "exit": whole, "fused": pa.bool_()}
    types |= {"top": listed, "tags": listed}
    schema = pa.schema({name: types.get(name, text) for name in layout.columns})
    remaining, at_once = iter(rows), max(1, _GROUP_CLASSES // (layout.top_k + 4))
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as table:
        while group := list(islice(remaining, at_once)):
            table.write_table(pa.Table.from_pylist(group, schema))


def _unicode(text: str) -> str:
    """A byte of a name that is not UTF-8 becomes an escape, as all three formats need."""
    if text.isascii():
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
