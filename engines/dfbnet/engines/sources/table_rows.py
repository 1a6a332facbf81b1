"""What tables of every format share: the column with the images, and what the others become."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from dfbnet.engines.errors import UnreadableError

TableRow: TypeAlias = dict[str, Any]

NO_IMAGE = "a row with no image"

_LABEL_COLUMN = re.compile("labels?|class", re.IGNORECASE)
_JSON = msgspec.json.Encoder(enc_hook=str, decimal_format="number")


def as_extra(row: Mapping[str, Any]) -> bytes:
    """For `SourceFile.extra`."""
    return _JSON.encode(row)


def label_column(columns: Sequence[str]) -> str | None:
    """The column of true labels. In a table that dfbnet wrote, `label` is a prediction."""
    if {"class_id", "confidence"} <= {*columns}:
        return None
    return next(filter(_LABEL_COLUMN.fullmatch, columns), None)


def as_label(value: object) -> str | None:
    return str(value).strip() or None if isinstance(value, str | int) else None


def choose_column(
    table: object, columns: Sequence[str], likely: Sequence[str], asked: str | None
) -> str:
    """`likely` are the columns that hold images, or their paths."""
    if asked in columns:
        return str(asked)
    if asked is None and len(likely) == 1:
        return likely[0]
    if asked is not None:
        problem = f"has no column {asked!r}"
    elif likely:
        problem, columns = "has images in more than one column", likely
    else:
        problem = "has no column of images, or of their paths or URLs"
    raise UnreadableError(
        f"{table} {problem}; give --column with one of {', '.join(map(repr, columns[:20]))}"
    )
