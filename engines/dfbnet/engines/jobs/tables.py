"""A job's rows, as CSV, JSON Lines or Parquet."""

import csv
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
from msgspec import UNSET, Struct, UnsetType

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.bundle.task_spec import KEPT
from dfbnet.engines.errors import DfbnetError, missing_extra
from dfbnet.engines.jobs.extra_columns import ExtraColumns
from dfbnet.engines.jobs.outcomes import StoredAnswer
from dfbnet.engines.terminal import as_unicode, printable

FIRST_FRAME_ONLY = "only the first frame was classified"

# A spreadsheet would run a cell that begins like this, unless it is a negative number.
_FORMULA = re.compile(r"\s*(?!-[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?$)[=+\-@]")
# Controls, line breaks, marks that reverse text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Classes in one row group of Parquet, which is built in memory.
_GROUP_CLASSES = 100_000
# This many raw numbers, or bytes of extra columns, count as one class.
_NUMBERS_PER_CLASS, _BYTES_PER_CLASS = 8, 32
_JSON = msgspec.json.Encoder()


class Listed(Struct, gc=False):
    label: str
    class_id: int
    probability: float


class Row(Struct, gc=False):
    file: str
    label: str | None = None
    class_id: int | None = None
    confidence: float | None = None
    exit: int | None = None
    fused: bool | None = None
    top: list[Listed] | None = None
    # These five are unset unless they are among the task's `answer_fields`.
    tags: list[Listed] | UnsetType | None = UNSET
    accepted: bool | UnsetType | None = UNSET
    band: int | UnsetType | None = UNSET
    kept: bool | UnsetType | None = UNSET
    outputs: dict[str, Any] | UnsetType | None = UNSET
    version: str = ""
    error: str | None = None
    note: str | None = None


# With extra columns, a row is a dict.
OutputRow: TypeAlias = Row | dict[str, Any]


class Layout:
    def __init__(self, metadata: ModelMetadata, version: str, top_k: int) -> None:
        self.metadata, self.version, self.top_k = metadata, version, top_k
        self._label_of, self._task = metadata.labels.__getitem__, metadata.task
        self._own_fields = metadata.task.answer_fields
        self.columns = [*msgspec.to_builtins(self.failed_row("", ""))]

    def row(self, name: str, answer: StoredAnswer) -> Row:
        top = self._listed(answer.classes, answer.probabilities)
        best = top[0].label, top[0].class_id, top[0].probability
        own = self._fields(answer) if self._own_fields else {}
        row = Row(
            as_unicode(name), *best, answer.exit, answer.fused, top, version=self.version, **own
        )
        row.note = FIRST_FRAME_ONLY if answer.has_later_frames else None
        return row

    def failed_row(self, name: str, error: str) -> Row:
        own: dict[str, Any] = dict.fromkeys(self._own_fields)
        return Row(as_unicode(name), version=self.version, error=as_unicode(error), **own)

    def _fields(self, answer: StoredAnswer) -> dict[str, Any]:
        task = self._task
        if task.is_raw:
            row = answer.raw_outputs()
            outputs = None if row is None else task.named(row.tolist())
            return {"kept": answer.classes[0] == KEPT, "outputs": outputs}
        fields = task.cut_fields(answer.probabilities[0]) if task.accept_above else {}
        if task.has_tags:
            fields["tags"] = self._listed(answer.tags, answer.tag_probabilities)
        return fields

    def _listed(self, classes: list[int], probabilities: list[float]) -> list[Listed]:
        return list(map(Listed, map(self._label_of, classes), classes, probabilities))


Writer: TypeAlias = Callable[[Path, Layout, ExtraColumns, Iterable[OutputRow]], None]


def writer_for(out: str) -> Writer:
    writers = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}
    if (suffix := Path(out).suffix.lower()) not in writers:
        raise DfbnetError(f"--out must end in .csv, .jsonl or .parquet, and {out} does not")
    if suffix == ".parquet" and not find_spec("pyarrow"):
        raise missing_extra("Parquet", "parquet")
    return writers[suffix]


def csv_header(columns: Sequence[str]) -> list[object]:
    return csv_cells({name: name for name in columns}, columns)


def csv_cells(row: Mapping[str, Any], columns: Iterable[str]) -> list[object]:
    cells = []
    for column in columns:
        cell = row.get(column)
        if isinstance(cell, list | dict):
            # As JSON, since a label may hold any separator.
            cell = _JSON.encode(
                [tag["label"] for tag in cell] if column == "tags" else cell
            ).decode()
        if isinstance(cell, str):
            if not cell.isprintable():
                cell = _UNSAFE.sub(lambda found: printable(found[0]), cell)
            cell = f"'{cell}" if _FORMULA.match(cell) else cell
        cells.append(cell)
    return cells


def _write_csv(path: Path, layout: Layout, extras: ExtraColumns, rows: Iterable[OutputRow]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(csv_header(columns := [*layout.columns, *extras.names.values()]))
        table.writerows(csv_cells(msgspec.to_builtins(row), columns) for row in rows)


def _write_json_lines(path: Path, _: Layout, __: ExtraColumns, rows: Iterable[OutputRow]) -> None:
    with path.open("wb") as file:
        file.writelines(_JSON.encode(row) + b"\n" for row in rows)


def _write_parquet(
    path: Path, layout: Layout, extras: ExtraColumns, rows: Iterable[OutputRow]
) -> None:
    import pyarrow as pa
    from pyarrow import json, parquet

    text, whole, share = pa.string(), pa.int32(), pa.float32()
    listed = pa.list_(pa.struct({"label": text, "class_id": whole, "probability": share}))
    types = {"class_id": whole, "confidence": share, "exit": whole, "fused": pa.bool_()}
    types |= {"top": listed, "tags": listed, "accepted": pa.bool_(), "band": whole}
    outputs = layout.metadata.task.outputs
    by_name = {item.name: share if item.size == 1 else pa.list_(share) for item in outputs}
    types |= {"kept": pa.bool_(), "outputs": pa.struct(by_name)}
    schema = pa.schema({name: types.get(name, text) for name in layout.columns} | extras.types)
    typed = json.ParseOptions(explicit_schema=schema)
    per_row = layout.top_k + 4 + sum(item.size for item in outputs) // _NUMBERS_PER_CLASS
    per_row += extras.mean_bytes // _BYTES_PER_CLASS + len(extras.names)
    if texts := [name for name, kind in extras.types.items() if kind == "string"]:
        rows = (_with_text_in(texts, row) for row in rows)
    remaining, at_once = iter(rows), max(1, _GROUP_CLASSES // per_row)
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as table:
        while group := list(islice(remaining, at_once)):
            # Arrow reads JSON several times as fast as it reads Python's objects.
            lines = _JSON.encode_lines(group)
            at_one_go = json.ReadOptions(block_size=len(lines))
            table.write_table(json.read_json(pa.py_buffer(lines), at_one_go, typed))


def _with_text_in(columns: Sequence[str], row: OutputRow) -> OutputRow:
    """A list, or a number among text, becomes JSON."""
    assert isinstance(row, dict)
    for name in columns:
        if not isinstance(row[name], str | None):
            row[name] = _JSON.encode(row[name]).decode()
    return row
