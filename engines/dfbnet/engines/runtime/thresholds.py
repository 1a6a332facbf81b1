"""Thresholds as users write them, checked against a model."""

import reprlib
from collections.abc import Sequence
from numbers import Real
from typing import TypeAlias

from dfbnet.engines.errors import ThresholdError

Thresholds: TypeAlias = tuple[float, ...]
# None keeps an exit's default.
PartialThresholds: TypeAlias = tuple[float | None, ...]
ThresholdsLike: TypeAlias = str | Sequence[float | None] | None


def resolve_thresholds(given: ThresholdsLike, defaults: Thresholds) -> Thresholds:
    """Takes "0.99,0.99,0.75" or a list. None, for the whole or for one exit, is the default."""
    if given is None:
        return defaults
    pairs = zip(parse_thresholds(given, defaults), defaults, strict=True)
    return tuple(default if value is None else value for value, default in pairs)


def parse_thresholds(
    given: str | Sequence[float | None], defaults: Thresholds
) -> PartialThresholds:
    """Validates thresholds. Each None stays, since the defaults may change before it is used."""
    items = given.strip().strip("[]").split(",") if isinstance(given, str) else given
    if len(items) != len(defaults):
        raise ThresholdError(
            f"thresholds needs {len(defaults)} numbers, one per exit, but has {len(items)}; "
            f"the defaults are {format_thresholds(defaults)}"
        )
    values = map(_parse, items) if isinstance(given, str) else items
    return tuple(
        None if value is None else _checked(value, exit_number)
        for exit_number, value in enumerate(values, start=1)
    )


def leaving_at(index: int, exits: int) -> Thresholds:
    """Thresholds that send every image to this exit, from 0."""
    return (1.0,) * index + (0.0,) * (exits - index)


def leave_defaults(given: PartialThresholds) -> bool:
    """Whether `given` sets no early exit's threshold, and does not ask for fusion."""
    return given[-1] in (None, 0) and all(item is None for item in given[:-1])


def format_thresholds(thresholds: Sequence[float]) -> str:
    """As `--thresholds` takes them, with no digit lost."""
    return ",".join(str(float(threshold)).removesuffix(".0") for threshold in thresholds)


def _parse(text: object) -> object:
    try:
        return None if str(text).strip() == "null" else float(str(text))
    except ValueError:
        return text


def _checked(value: object, exit_number: int) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and value <= 1 and not value < 0:
        return float(value)
    raise ThresholdError(
        f"threshold {exit_number} must be a number from 0 to 1, not {reprlib.repr(value)}"
    )
