"""Reads the CSV file of `--expect`: the answers that the user's own pipeline gives."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import fold_name
from dfbnet.engines.images.source_file import kind_of
from dfbnet.models.loaders.label_files import is_literal, parse_literal
from dfbnet.models.loaders.text_files import TableRows, read_table

# A label's classes: more than one, where they share a name.
Label: TypeAlias = tuple[int, ...]
# The top label or, with many labels, all the tags.
LabelSet: TypeAlias = frozenset[Label]

_FILE_COLUMNS = ("file", "filename", "file_name", "filepath", "path", "image_path", "image", "url")
# In a table that has both, `label` is the ground truth, and so comes second.
_LABEL_COLUMNS = ("prediction", "predicted", "label", "class")
_TAG_COLUMNS = ("tags", "tag", "labels")
_BETWEEN_TAGS = (r"\s*[|;,]\s*", " ")


def read_expectations(path: Path, metadata: ModelMetadata) -> dict[str, LabelSet]:
    """The answers, by the image's file name."""
    return read_table(path, _Reader(path, metadata).answers)


class _Reader:
    def __init__(self, path: Path, metadata: ModelMetadata) -> None:
        self._path, self._labels = path, metadata.labels
        self._has_tags = metadata.task.is_multi_label
        self._classes = defaultdict(list)
        for names in (metadata.labels, metadata.aliases):
            for index, name in enumerate(names):
                self._classes[fold_name(name)].append(index)

    def answers(self, rows: TableRows) -> dict[str, LabelSet]:
        file_column, label_column, width = 0, 1, 2
        if rows and self._is_header(rows[0]):
            header, *rows = rows
            file_column, width = _column(header, _FILE_COLUMNS, 0), len(header)
            label_column = _column(header, _TAG_COLUMNS * self._has_tags + _LABEL_COLUMNS, 1)
        if not any(len(row) > 1 for row in rows):
            raise DfbnetError(f"{self._path} has no rows of file,label; write one for each image")
        answers: dict[str, LabelSet] = {}
        for row in rows:
            # Cells past the header's come from commas that were written without quotes.
            cells = row[label_column : label_column + 1 + max(0, len(row) - width)]
            if not (any(row[file_column : file_column + 1]) and (cells or self._has_tags)):
                raise DfbnetError(f"{self._path} has the row {row}, and each must be file,label")
            name = row[file_column]
            answers[name] = answers.get(name, frozenset()) | self._answer(cells or [""])
            if len(answers[name]) > 1 and not self._has_tags:
                raise DfbnetError(
                    f"{self._path} has several labels for {name!r}; if they are tags, pass "
                    "--multi-label"
                )
        return answers

    def _is_header(self, row: Sequence[str]) -> bool:
        return "image" not in map(kind_of, row) and not any(map(self._label, row[1:2]))

    def _answer(self, cells: Sequence[str]) -> LabelSet:
        """The first interpretation in which every name is one of the model's."""
        cell = cells[0]
        readings: list[Sequence[str]] = [[cell], [", ".join(cells)]]
        if self._has_tags:
            if cell in ("", "[]"):
                return frozenset()
            # A further cell that is a number may be a score.
            if not any(map(str.isdecimal, cells[1:])):
                readings.insert(0, cells)
            readings += (re.split(mark, cell) for mark in _BETWEEN_TAGS)
            with suppress(ValueError):
                readings += [parse_literal(cell)] if is_literal(cell) else []
        for names in readings:
            if all(labels := [*map(self._label, names)]):
                return frozenset(labels)
        raise DfbnetError(
            f"{self._path} has the label {cell!r}, and the model's are such as "
            f"{self._labels[0]!r}; pass --labels, or write class numbers"
        )

    def _label(self, name: str) -> Label:
        by_number = [int(name)] if name.isdecimal() and int(name) < len(self._labels) else []
        return tuple(self._classes.get(fold_name(name)) or by_number)


def _column(header: Sequence[str], names: Sequence[str], usual: int) -> int:
    titles = [cell.casefold() for cell in header]
    return next((titles.index(name) for name in names if name in titles), usual)
