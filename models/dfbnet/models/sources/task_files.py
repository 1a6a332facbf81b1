"""The files of `--prompts` and `--tag-threshold`."""

import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import match_labels
from dfbnet.models.sources.label_files import normalise_spaces, read_text, unquoted

log = logging.getLogger(__name__)

# Spreadsheets write 0,35 wherever the comma is the decimal mark.
_THRESHOLD_LINE = re.compile(
    r"""(?:(?P<quote>["']?)(?P<tag>.+?)(?P=quote)(?: ?[,;:=] ?| ))??"""
    r"""["']?(?P<number>0,[0-9]+|-?[0-9]*\.?[0-9]+(?:[eE]-?[0-9]+)?)["']?"""
)
_LONGEST_LINE = 1000
_PROMPT_FORMS = "write a prompt on each line, or a label, a tab and a prompt"
_FORMS = "write tag,threshold on each line, or one number per line in the order of the labels"


def read_prompts(path: Path) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The labels and the prompts. A line is a prompt, or a label, a tab and a prompt."""
    if path.suffix.lower() in (".csv", ".json"):
        raise DfbnetError(f"--prompts takes a text file, not {path.suffix}; {_PROMPT_FORMS}")
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        cells = [unquoted(cell) for cell in map(normalise_spaces, line.split("\t")) if cell]
        if len(cells) > 2:
            raise DfbnetError(f"line {number} of {path} has {len(cells)} columns; {_PROMPT_FORMS}")
        if cells and [cell.casefold() for cell in cells] != ["label", "prompt"]:
            rows.append(cells)
    if 0 < len(bare := [row[0] for row in rows if len(row) == 1]) < len(rows):
        log.warning("In %s, %r has no label as others do, and is taken as a prompt", path, bare[0])
    return tuple(row[0] for row in rows), tuple(row[-1] for row in rows)


def check_prompts(prompts: Sequence[str]) -> None:
    if len(prompts) < 2:
        raise DfbnetError(f"--prompts needs at least two, one on each line, and has {len(prompts)}")
    if (repeated := Counter(prompts).most_common(1)[0])[1] > 1:
        raise DfbnetError(f"--prompts has {repeated[0]!r} twice, which would halve its probability")


def read_tag_thresholds(path: Path, labels: Sequence[str]) -> tuple[float, ...]:
    """In the order of the labels."""
    text = read_text(path).strip()
    is_json = re.match(r"\{|\[\s*[\d.]", text)
    rows = _from_json(path, text) if is_json else _from_lines(path, text)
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


def _from_lines(path: Path, text: str) -> list[tuple[str, float]]:
    rows, lines = [], (normalise_spaces(line).rstrip(",; ") for line in text.split("\n"))
    for index, line in enumerate(filter(None, lines)):
        if found := len(line) <= _LONGEST_LINE and _THRESHOLD_LINE.fullmatch(line):
            rows.append((found["tag"] or "", float(found["number"].replace(",", "."))))
        # The first may be a header. If it was a tag's, that tag is then found to have none.
        elif index:
            raise DfbnetError(f"{path} has no threshold in the line {line[:60]!r}; {_FORMS}")
    return rows
