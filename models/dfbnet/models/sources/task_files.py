"""The files of `--prompts` and `--tag-threshold`."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import match_labels
from dfbnet.models.sources.label_files import normalise_spaces, read_text

# Spreadsheets write 0,35 wherever the comma is the decimal mark.
_THRESHOLD_LINE = re.compile(
    r"""(?:(?P<quote>["']?)(?P<tag>.+?)(?P=quote)(?: ?[,;:=] ?| ))??"""
    r"""["']?(?P<number>0,[0-9]+|-?[0-9]*\.?[0-9]+(?:[eE]-?[0-9]+)?)["']?"""
)
_LONGEST_LINE = 1000
_FORMS = "write tag,threshold on each line, or one number per line in the order of the labels"


def read_prompts(path: Path) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The labels and the prompts. A line is a prompt, or a label, a tab and a prompt."""
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if len(cells := list(filter(None, map(normalise_spaces, line.split("\t"))))) > 2:
            raise DfbnetError(
                f"line {number} of {path} has {len(cells)} columns; write a prompt, or a label, "
                "a tab and a prompt"
            )
        rows += [(cells[0], cells[-1])] if cells else []
    return tuple(label for label, _ in rows), tuple(prompt for _, prompt in rows)


def check_prompts(prompts: Sequence[str]) -> None:
    if len(prompts) < 2:
        raise DfbnetError(f"--prompts needs at least two, one on each line, and has {len(prompts)}")
    if (repeated := Counter(prompts).most_common(1)[0])[1] > 1:
        raise DfbnetError(f"--prompts has {repeated[0]!r} twice, which would halve its probability")


def read_tag_thresholds(path: Path, labels: Sequence[str]) -> tuple[float, ...]:
    """In the order of the labels."""
    text = read_text(path).strip()
    is_json = re.match(r"\{|\[\s*[\d.]", text)
    rows = _from_json(path, text) if is_json else _from_lines(path, text, labels)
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


def _from_lines(path: Path, text: str, labels: Sequence[str]) -> list[tuple[str, float]]:
    rows, lines = [], list(filter(None, map(normalise_spaces, text.split("\n"))))
    has_header = len(lines) == len(labels) + 1
    for index, line in enumerate(lines):
        if found := len(line) <= _LONGEST_LINE and _THRESHOLD_LINE.fullmatch(line):
            rows.append((found["tag"] or "", float(found["number"].replace(",", "."))))
        elif index or not has_header:
            raise DfbnetError(f"{path} has no threshold in the line {line[:60]!r}; {_FORMS}")
    return rows
