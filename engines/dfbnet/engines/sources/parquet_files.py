"""A Parquet file, with paths or with the images inside, as Hugging Face's data sets have them."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader, BytesIO
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from dfbnet.engines.errors import UnreadableError, first_line, missing_extra
from dfbnet.engines.images.formats import HEAD_BYTES, begins_as_image
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.sources.archive_members import Wanted, check_count, content_of
from dfbnet.engines.sources.table_rows import (
    NO_IMAGE,
    TableRow,
    as_extra,
    as_label,
    choose_column,
    label_column,
)

NO_IMAGES_INSIDE = "a table with no images inside"

# A row group may have gigabytes, so it is read in pieces of about this size.
_BATCH_BYTES, _BATCH_ROWS = 4 << 20, 256
# How many rows show what a column of bytes holds. Short values are ids, hashes or text.
_FIRST_ROWS, _ENOUGH_VALUES, _SHORT_BYTES = 1000, 8, 256


class ParquetTable:
    def __init__(self, file: SourceFile, stream: BufferedReader) -> None:
        try:
            from pyarrow import parquet
        except ImportError:
            raise UnreadableError(str(missing_extra(f"the table {file}", "parquet"))) from None
        if not stream.seekable():
            raise UnreadableError(f"{file} needs a server that answers range requests; download it")
        self._file = file
        with self._reading():
            self._table = parquet.ParquetFile(
                stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
            )
            self._schema = self._table.schema_arrow
        self._label = label_column(self._schema.names)
        self._class_names = _class_names(self._schema.metadata or {}).get(self._label or "")
        self._with_paths = [item.name for item in self._schema if _is_hugging_face_file(item.type)]
        first = self._first_values([item.name for item in self._schema if _has_bytes(item.type)])
        self.image_columns = [name for name, own in first.items() if any(map(begins_as_image, own))]
        self._as_text = {
            name: _as_text_like(own)
            for name, own in first.items()
            if name not in self.image_columns
            and not self._schema.field(name).type.num_fields
            and max(map(len, own), default=0) <= _SHORT_BYTES
        }
        left_out = first.keys() - {*self._with_paths, *self._as_text}
        # Longer bytes are left out, but a Hugging Face image leaves its path.
        self.extra_names = [name for name in self._schema.names if name not in left_out]

    def rows(self) -> Iterator[TableRow]:
        """Without any bytes."""
        return map(self._without_bytes, self._rows(self.extra_names))

    def label_of(self, value: object) -> str | None:
        """For a cell of the label column."""
        if (names := self._class_names) and isinstance(value, int):
            # Hugging Face gives -1 to an image with no label.
            value = names[value] if 0 <= value < len(names) else None
        return as_label(value)

    def members(self, wanted: Wanted, asked: str | None) -> Iterator[SourceFile]:
        """Each is named for its row, since the paths in a table may be missing or repeated."""
        if not (images := self.image_columns):
            raise Skipped(NO_IMAGES_INSIDE)
        column = choose_column(self._file, images, images, asked)
        check_count(self._table.metadata.num_rows)
        file, extra = self._file, self.extra_names
        for number, row in enumerate(self._rows([*dict.fromkeys([*extra, column])])):
            if isinstance(value := row[column], list):
                raise UnreadableError(f"the column {column!r} has a list in each row; flatten it")
            content = _bytes_in(value)
            names = f"{file.name}/{number:07}", f"{file.location}/{number:07}"
            if not wanted(member := SourceFile(*names, "image", len(content), f"{len(content)} -")):
                continue
            row = self._without_bytes(row)
            label = self.label_of(row.get(self._label)) if self._label else None
            member = replace(member, extra=as_extra(row), label=label)
            if content:
                yield replace(member, content=content_of(member, BytesIO(content).read))
            elif row.get(column):
                missing = UnreadableError("its row has only a path, and the others have images")
                yield replace(member, content=missing)
            else:
                yield replace(member, content=Skipped(NO_IMAGE))

    def _first_values(self, columns: list[str]) -> dict[str, list[bytes]]:
        """The beginnings of a few that are not empty."""
        found: dict[str, list[bytes]] = {name: [] for name in columns}
        for row in islice(self._rows(columns), _FIRST_ROWS) if columns else ():
            for name, value in row.items():
                found[name] += filter(None, [_bytes_in(value)[:HEAD_BYTES]])
            if min(map(len, found.values())) >= _ENOUGH_VALUES:
                break
        return found

    def _without_bytes(self, row: TableRow) -> TableRow:
        row = {name: row[name] for name in self.extra_names}
        for name in self._with_paths:
            row[name] = row[name] and row[name]["path"]
        for name, as_text in self._as_text.items():
            row[name] = None if row[name] is None else as_text(row[name])
        # A decimal becomes text, which loses no digit.
        plain: TableRow = msgspec.to_builtins(row, enc_hook=str)
        return plain

    def _rows(self, columns: Sequence[str]) -> Iterator[TableRow]:
        with self._reading():
            for index in range(self._table.num_row_groups):
                group = self._table.metadata.row_group(index)
                rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                size = max(1, min(rows, _BATCH_ROWS))
                for batch in self._table.iter_batches(size, [index], columns, use_threads=False):
                    yield from _with_plain_times(batch).to_pylist()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        from pyarrow import ArrowException

        try:
            yield
        except MemoryError:
            raise
        except (ArrowException, OSError, ValueError, OverflowError) as error:
            raise UnreadableError(
                f"{self._file} cannot be read as Parquet: {first_line(error)}"
            ) from error


def _has_bytes(kind: Any) -> bool:
    parts = (kind.field(index).type for index in range(kind.num_fields))
    return any(map(_has_bytes, parts)) if kind.num_fields else "binary" in str(kind)


def _as_text_like(values: list[bytes]) -> Callable[[bytes], str]:
    """Some writers store text as bytes. Any other bytes are written in hexadecimal."""
    with suppress(UnicodeError):
        if all(value.decode().isprintable() for value in values):
            return lambda value: value.decode(errors="backslashreplace")
    return bytes.hex


def _with_plain_times(batch: Any) -> Any:
    """Without pandas, PyArrow has no Python type for nanoseconds."""
    from pyarrow import compute

    for index, item in enumerate(batch.schema):
        if str(item.type).startswith("timestamp[ns"):
            zone = "%Ez" if item.type.tz else ""
            times = compute.strftime(batch.column(index), f"%Y-%m-%dT%H:%M:%S{zone}")
            batch = batch.set_column(index, item.name, times)
    return batch


def _is_hugging_face_file(kind: Any) -> bool:
    return {kind.field(index).name for index in range(kind.num_fields)} == {"bytes", "path"}


def _bytes_in(value: object) -> bytes:
    """Of a list, those of its first item."""
    match value:
        case bytes(content) | {"bytes": bytes(content)}:
            return content
        case [first, *_]:
            return _bytes_in(first)
    return b""


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """By column. Hugging Face stores a label as its number."""
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: item["names"] for name, item in features.items() if "names" in item}
    return {}
