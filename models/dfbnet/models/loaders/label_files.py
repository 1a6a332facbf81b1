"""Reads a file of class names. An ambiguous one is refused."""

import ast
import json
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.text_files import TableRows, normalise_spaces, read_text, readings

_ID_AND_COLON = re.compile(r"""(["']?)(?P<id>[0-9]{1,9})\1 ?: ?(["']?)(?P<name>.+?)\3,?""")
# Such as "1,000 yen" and "16:9"; "2. Liga", "0 fingers" and "0=cat"; and "cat: 0".
_IN_ONE_NUMBER = re.compile(r"([0-9]{1,9})[,:][0-9].*")
_NUMBER_FIRST = re.compile(r"([0-9]{1,9})(?:[.)]? |[=|]).+")
_NUMBER_LAST = re.compile(r".+[:=|] ?([0-9]{1,9})")
_NUMBER = re.compile(r"-?[0-9]+(?:[.,][0-9]+)?")
_NAME_COLUMN = re.compile(r"(class|label|tag)s?|((class|label|tag|display)[ _]?)?names?", re.I)
_ID_COLUMN = re.compile(r"(.*[ _]|class|label)?(id|idx|index)|label|class", re.I)
_FORMS = 'write a JSON list such as ["cat", "dog"], or lines such as `0: cat`'


def read_labels(path: Path, classes: int) -> tuple[str, ...]:
    text = read_text(path)
    try:
        if is_literal(text):
            labels = parse_literal(text)
        else:
            labels = _from_lines(text, classes, is_table=path.suffix.lower() in (".csv", ".tsv"))
    except ValueError as error:
        raise DfbnetError(f"{path} {error}; {_FORMS}") from error
    if len(labels) != classes:
        raise DfbnetError(
            f"{path} has {len(labels)} labels, and the model has {classes} classes; write one on "
            "each line, in the order of the model's outputs"
        )
    return labels


def lines_of(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(normalise_spaces, text.split("\n"))))


def is_literal(text: str) -> bool:
    # A first label such as "[unknown]" opens no list.
    return re.match(r"""\s*(\{|\[\s*["'\[{\d])""", text) is not None


def parse_literal(text: str) -> tuple[str, ...]:
    """A list or a map, in JSON or Python. A `ValueError` reads on from the file's name."""
    try:
        # As pairs, since a map from label to id may have a label twice.
        parsed = json.loads(text, object_pairs_hook=tuple)
    except ValueError as error:
        try:
            parsed = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError):
            raise ValueError(f"is neither JSON nor a Python list or dict ({error})") from None
    if isinstance(parsed, list):
        return tuple(map(_name, parsed))
    if not isinstance(parsed, dict | tuple):
        raise ValueError("holds a set, which has no order")
    pairs = list(parsed.items() if isinstance(parsed, dict) else parsed)
    # A transformers config.json.
    pairs = list(dict(pairs).get("id2label", pairs))
    keys, values = [str(key) for key, _ in pairs], [value for _, value in pairs]
    if all(isinstance(value, int) for value in values):
        ids = list(map(str, values))
        if _are_ids(keys) and not _are_ids(ids):
            return _by_id(keys, values)
        if _are_ids(keys) and _by_id(keys, values) != _by_id(ids, keys):
            raise ValueError(
                "is ambiguous: it may be a map from ids to labels, or from labels to ids"
            )
        return _by_id(ids, keys)
    if not all(map(str.isdecimal, keys)):
        raise ValueError("is a map, but neither from ids nor to ids")
    return _by_id(keys, values)


def _from_lines(text: str, classes: int, is_table: bool) -> tuple[str, ...]:
    lines = lines_of(text)
    if _numbers(_IN_ONE_NUMBER, lines):
        return _unless_ids(_IN_ONE_NUMBER, lines)
    # A header, such as YOLO's `names:`, may come first.
    found = [*filter(None, map(_ID_AND_COLON.fullmatch, lines))]
    has_header = len(lines) == classes + 1 and not _ID_AND_COLON.fullmatch(lines[0])
    if found and len(found) == len(lines) - has_header:
        return _by_id([item["id"] for item in found], [item["name"] for item in found])
    for delimiter, rows in readings(text):
        if not rows:
            continue
        # pandas calls its index "", and a column with no name "0".
        are_titles = not (rows[0][0] and any(map(_NUMBER.fullmatch, rows[0])))
        has_titles = are_titles and len(rows) == classes + 1
        header, body = (rows[0], rows[1:]) if has_titles else ([], rows)
        columns = [list(cells) for cells in zip_longest(*body, fillvalue="")]
        # A name may hold commas or semicolons, as "Audi A4, 2012" does, but no tab or id.
        is_prose = f"{delimiter} " in lines[0]
        has_numbers = any(
            _are_ids(cells) if is_prose else all(map(_NUMBER.fullmatch, cells)) for cells in columns
        )
        if min(map(len, rows)) > 1 and (is_table or delimiter == "\t" or has_numbers):
            return _from_columns(header, columns)
        if max(map(len, rows)) == 1:
            lines = tuple(row[0] for row in rows)
            break
    if len(lines) == classes + 1 and _NAME_COLUMN.fullmatch(lines[0]):
        lines = lines[1:]
    return _unless_ids(_NUMBER_LAST, _unless_ids(_NUMBER_FIRST, lines))


def _from_columns(header: Sequence[str], columns: TableRows) -> tuple[str, ...]:
    titled = list(zip([*header, *[""] * len(columns)], columns, strict=False))
    numbered = [(title, cells) for title, cells in titled if _are_ids(cells)]
    ids = [cells for title, cells in numbered if _ID_COLUMN.fullmatch(title)]
    ids += (cells for title, cells in titled if title.casefold() == "id" and cells not in ids)
    if not ids and len(columns) == 2:
        ids = [cells for cells in columns if all(map(str.isdecimal, cells))][:1]
    if not ids:
        # Such a column may be a count or a rank, and the rows in order already.
        ids = [list(map(str, range(len(columns[0])))), *(cells for _, cells in numbered)]
    others = [(title, cells) for title, cells in titled if cells not in ids]
    names = [item for item in others if _NAME_COLUMN.fullmatch(item[0])] or others
    if len(names) != 1 or len(header) not in (0, len(columns)):
        raise ValueError(
            f"has {len(columns)} columns, as in {[cells[0] for cells in columns]}, and no header "
            "that names them all, and calls just one of them `name`"
        )
    first, *orders = (_by_id(cells, names[0][1]) for cells in ids)
    if any(order != first for order in orders):
        raise ValueError("is ambiguous, as no single column called `id` gives its order")
    return first


def _numbers(form: re.Pattern[str], lines: Sequence[str]) -> list[str]:
    """Empty unless every line has one."""
    numbers = [found[1] for found in map(form.fullmatch, lines) if found]
    return numbers if len(numbers) == len(lines) else []


def _unless_ids(form: re.Pattern[str], lines: tuple[str, ...]) -> tuple[str, ...]:
    if _are_ids(_numbers(form, lines)):
        raise ValueError(
            f"is ambiguous: the number in a line such as {lines[0]!r} may be its id, or part "
            "of its name"
        )
    return lines


def _are_ids(cells: Sequence[str]) -> bool:
    if not (cells and all(map(str.isdecimal, cells))):
        return False
    return {*map(int, cells)} in ({*range(len(cells))}, {*range(1, len(cells) + 1)})


def _by_id(ids: Sequence[str], names: Sequence[Any]) -> tuple[str, ...]:
    by_id = {int(n): name for n, name in zip(ids, names, strict=True) if n.isdecimal()}
    first = 0 if 0 in by_id else 1
    wanted = range(first, first + len(names))
    if missing := set(wanted) - by_id.keys():
        raise ValueError(f"numbers its {len(names)} labels, but none has the id {min(missing)}")
    return tuple(_name(by_id[number]) for number in wanted)


def _name(item: object) -> str:
    match item:
        case [str(), str(name)]:
            # Keras's index of ImageNet: a WordNet id, then the name.
            return normalise_spaces(name)
        case str() | int() if normalise_spaces(str(item)):
            return normalise_spaces(str(item))
    raise ValueError(f"has {item!r} where a label should be")
