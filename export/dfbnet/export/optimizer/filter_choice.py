"""A filter's task, from the user's rules and the model's raw outputs."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dfbnet.engines.bundle.task_spec import KEPT, Flag, RawOutput, Rule, TaskSpec
from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.label_files import read_labels
from dfbnet.models.loaders.labels import spelt_out
from dfbnet.models.loaders.raw_outputs import (
    MOST_NAMED,
    RawChoice,
    RawRequest,
    labelled_output,
    listed,
)

_RULE = re.compile(r"(.+)([<>])([^<>]+)")
_INDEXED = re.compile(r"(.+)\[([0-9]{1,9})\]")
_PLACEHOLDER = re.compile(r"LABEL_\d+")


class _Typed(NamedTuple):
    """A rule as the user wrote it."""

    name: str
    comparison: str
    value: float


def request_for(rules: Sequence[str], also_return: Sequence[str]) -> RawRequest:
    """Raises if a rule is malformed, so that no model is loaded for nothing."""
    names = [_parse(text).name for text in rules]
    bases = (found[1] if (found := _INDEXED.fullmatch(name)) else name for name in names)
    return RawRequest(frozenset(bases), frozenset(also_return))


def filter_task(
    choice: RawChoice,
    rules: Sequence[str],
    also_return: Sequence[str],
    labels: Path | Sequence[str] | None,
    own_labels: Sequence[str],
) -> TaskSpec:
    unnamed = TaskSpec(kind="raw", outputs=choice.outputs)
    task = TaskSpec(kind="raw", outputs=_named(choice.outputs, also_return, labels, own_labels))
    # An output still answers to the name that it has in the model.
    columns = unnamed.columns | task.columns
    choice = replace(choice, outputs=task.outputs)
    for name in also_return:
        if name not in columns:
            raise _no_such_output(f"--also-return {name}", choice)
    found = {_resolved(_parse(text), columns, task, choice) for text in rules}
    # In one order, so that the order of the options changes no version.
    in_order = sorted(found, key=lambda rule: tuple(dict(rule).values()))
    _require_possible(in_order)
    flags = (Flag(class_id=KEPT),) * bool(found)
    return TaskSpec(kind="raw", outputs=task.outputs, rules=tuple(in_order), flags=flags)


def as_typed(task: TaskSpec) -> list[str]:
    """The task's rules, as `--keep-if` takes them."""
    sizes = {item.name: item.size for item in task.outputs}
    return [
        f"{rule.output}{f'[{rule.index}]' * (sizes[rule.output] > 1)}{rule.comparison}{rule.value}"
        for rule in task.rules
    ]


def _parse(text: str) -> _Typed:
    if not (found := _RULE.fullmatch(text)):
        # A shell takes the rest of an unquoted rule for a redirection.
        raise DfbnetError(
            f"--keep-if takes an output's name, > or <, and a number, such as 'aesthetic>5.5', "
            f"and not {text!r}. Put it in quotes"
        )
    if found[3].startswith("="):
        raise DfbnetError(f"--keep-if compares strictly, with > or <, and {text!r} has {found[2]}=")
    try:
        value = float(found[3])
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise DfbnetError(f"--keep-if needs a number after the {found[2]} of {text!r}, such as 5.5")
    return _Typed(found[1].strip(), found[2], value)


def _named(
    outputs: tuple[RawOutput, ...],
    returned: Sequence[str],
    given: Path | Sequence[str] | None,
    own: Sequence[str],
) -> tuple[RawOutput, ...]:
    """Labels name the outputs of one number or, if there is none, each number of one output."""
    scores = [item for item in outputs if item.size == 1]
    scores = scores or [*filter(None, [labelled_output(outputs, returned)])]
    count = sum(item.size for item in scores)
    if given is None:
        are_names = all(name and not _PLACEHOLDER.fullmatch(name) for name in own)
        if not (len(scores) == 1 and are_names and len({*own}) == len(own) == count <= MOST_NAMED):
            return outputs
        given = own
    if not scores:
        raise DfbnetError(f"--labels could be for any of {listed(outputs)}; use NAME[0] instead")
    given = spelt_out(given, count)
    names = read_labels(given, count) if isinstance(given, Path) else given
    if len(names) != count or not all(names):
        raise DfbnetError(f"--labels needs a name for each of the model's {count} scores")
    new = (RawOutput(name=name) for name in names)
    named = tuple(part for i in outputs for part in (islice(new, i.size) if i in scores else [i]))
    if len({item.name for item in named}) < len(named):
        raise DfbnetError("--labels gives two outputs the same name")
    return named


def _resolved(rule: _Typed, columns: dict[str, slice], task: TaskSpec, choice: RawChoice) -> Rule:
    name, index = rule.name, None
    if name not in columns and (found := _INDEXED.fullmatch(name)):
        name, index = found[1], int(found[2])
    if name not in columns and {*name} & {*"<>"}:
        raise DfbnetError(f"--keep-if takes one comparison; give {name!r} a rule of its own")
    if name not in columns:
        raise _no_such_output(f"--keep-if {rule.name}", choice)
    size = columns[name].stop - columns[name].start
    if (size > 1) if index is None else (index >= size):
        raise DfbnetError(
            f"a rule compares one number, and {name!r} has {size:,}: write {name}[0] to "
            f"{name}[{size - 1}], not {rule.name}"
        )
    column = columns[name].start + (index or 0)
    output, span = next(item for item in task.columns.items() if column < item[1].stop)
    fields = {"comparison": rule.comparison, "value": rule.value, "index": column - span.start}
    return Rule.model_validate({"output": output, **fields})


def _no_such_output(option: str, choice: RawChoice) -> DfbnetError:
    outputs = [*choice.outputs, *choice.left_out]
    indexed = [f"; a rule reads a number of a list as {i.name}[0]" for i in outputs if i.size > 1]
    return DfbnetError(
        f"{option} names no output of the model, which has {listed(outputs)}. "
        f"--labels renames its scores{''.join(indexed[:1])}"
    )


def _require_possible(rules: Sequence[Rule]) -> None:
    for low in (rule for rule in rules if rule.comparison == ">"):
        for high in (rule for rule in rules if rule.comparison == "<"):
            if (low.output, low.index) == (high.output, high.index) and low.value >= high.value:
                raise DfbnetError(
                    f"an image is kept if every rule holds, and no {low.output!r} is both above "
                    f"{low.value:g} and below {high.value:g}"
                )
