"""The files of `--prompts` and `--tag-threshold`."""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import match_labels
from dfbnet.models.loaders.label_files import is_literal
from dfbnet.models.loaders.text_files import TableRows, read_table, read_text, rows_of

# A column's title ends in such a word, after two others at most.
_TITLE = re.compile(
    r"(\w+\W){0,2}(label|class|name|categor(y|ie)|tag|prompt|text|caption|description)(e?s)?\W?",
    re.I,
)
_PROMPT_FORMS = "write a prompt on each line, or on each a label, a tab and a prompt"
_FORMS = "write tag,threshold on each line, or one number per line in the order of the labels"


def read_prompts(path: Path) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The labels and the prompts."""
    if path.suffix.lower() in (".csv", ".json") or is_literal(text := read_text(path)):
        raise DfbnetError(f"--prompts takes a text file, not CSV or JSON; {_PROMPT_FORMS}")
    try:
        rows = rows_of(text, "\t")
    except csv.Error:
        # Such as `"stop" sign`, whose quotes are part of the text.
        rows = rows_of(text, "\t", csv.QUOTE_NONE)
    rows = [[cell for cell in row if cell] for row in rows]
    if rows and rows[0][-1].casefold() in ("prompt", "prompts"):
        del rows[0]
    elif rows and _may_be_a_header(rows[0], rows[1:]):
        raise DfbnetError(
            f"{path} is ambiguous: its first line, {' '.join(rows[0])!r}, may be a header or "
            "a class. Delete a header; put the line `prompt` above a class"
        )
    for row in rows:
        if len(row) > 2 or len(row) != len(rows[0]):
            raise DfbnetError(f"{path} has the row {row}, after {rows[0]}; {_PROMPT_FORMS}")
    labels, prompts = tuple(row[0] for row in rows), tuple(row[-1] for row in rows)
    if prompts and all(map(_may_be_other_columns, labels, prompts)):
        raise DfbnetError(
            f"{path} is ambiguous: {prompts[0]!r} may not be the prompt of the row {rows[0]}; "
            f"{_PROMPT_FORMS}"
        )
    return labels, prompts


def _may_be_other_columns(label: str, prompt: str) -> bool:
    """The label may come last, or before a delimiter that is no tab."""
    return label.count(" ") > prompt.count(" ") + 1 or bool(re.match(r"[^,;]+[,;]\S", label))


def _may_be_a_header(first: list[str], others: TableRows) -> bool:
    is_the_only_word = " " not in first[-1] and all(" " in row[-1] for row in others)
    are_titles = first[0].startswith("#") or all(map(_TITLE.fullmatch, first))
    return are_titles or (len(others) > 1 and is_the_only_word)


def as_classes(labels: Sequence[str], prompts: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Each label's prompts, in the order of their first lines."""
    classes: dict[str, list[str]] = {}
    for label, prompt in zip(labels, prompts, strict=True):
        classes.setdefault(label, []).append(prompt)
    if prompts and (repeated := Counter(prompts).most_common(1)[0])[1] > 1:
        raise DfbnetError(f"--prompts has {repeated[0]!r} twice; keep one")
    if len(classes) < 2:
        raise DfbnetError(f"--prompts needs at least two classes, and has {len(classes)}")
    return {label: tuple(own) for label, own in classes.items()}


def read_tag_thresholds(path: Path, labels: Sequence[str]) -> tuple[float, ...]:
    """In the order of the labels."""
    if re.match(r"\s*(\{|\[\s*[\d.])", text := read_text(path)):
        return _in_order(path, _from_json(path, text), labels)
    return read_table(path, lambda rows: _in_order(path, _from_rows(path, rows), labels))


def _in_order(
    path: Path, rows: Sequence[tuple[str, float]], labels: Sequence[str]
) -> tuple[float, ...]:
    for tag, value in rows:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
            of_tag = f" of {tag!r}" if tag else ""
            raise DfbnetError(f"in {path}, the threshold{of_tag} is {value!r}, not from 0 to 1")
    tags = [tag for tag, _ in rows if tag]
    if not tags and len(rows) == len(labels):
        return tuple(value for _, value in rows)
    if len(tags) < len(rows) or not tags:
        raise DfbnetError(f"{path} has {len(rows)} thresholds for {len(labels)} tags; {_FORMS}")
    # In the model's own order, labels that share a name are no problem.
    classes = range(len(labels)) if tags == [*labels] else match_labels(tags, labels, kind="tag")
    uses = Counter(classes)
    if odd := [class_id for class_id in range(len(labels)) if uses[class_id] != 1]:
        raise DfbnetError(
            f"{path} has {uses[odd[0]]} thresholds for {labels[odd[0]]!r}, and each tag needs one"
        )
    return tuple(value for _, (_, value) in sorted(zip(classes, rows, strict=True)))


def _from_json(path: Path, text: str) -> list[tuple[str, float]]:
    try:
        # As pairs, so that a tag that is there twice is noticed.
        parsed = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise DfbnetError(f"{path} is not valid JSON ({error}); {_FORMS}") from error
    return [*parsed] if isinstance(parsed, tuple) else [("", value) for value in parsed]


def _from_rows(path: Path, rows: TableRows) -> list[tuple[str, float]]:
    found = []
    # pandas calls its index "", and a column with no name "0".
    for index, (*tag, number) in enumerate(rows[rows[:1] == [["", "0"]] :]):
        try:
            value = float(number.replace(",", "."))
        except ValueError:
            # The first may be a header. If it was a tag's, that tag is then found to have none.
            if not index:
                continue
            raise DfbnetError(f"{path} has no threshold in {number[:60]!r}; {_FORMS}") from None
        if len(tag) > 1:
            raise DfbnetError(
                f"{path} has {len(tag) + 1} columns in the row of {tag[0]!r}; {_FORMS}"
            )
        found.append(("".join(tag), value))
    return found
