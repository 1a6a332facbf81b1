"""What a transformers `config.json` says of the classes."""

from collections.abc import Mapping
from typing import Any

from dfbnet.models.loaders.pretrained import Activation

_ACTIVATIONS: dict[str | None, tuple[Activation, ...]] = {
    "single_label_classification": ("softmax",),
    "multi_label_classification": ("sigmoid",),
    "regression": ("none",),
    # As transformers' own pipeline reads it.
    None: ("softmax", "sigmoid"),
}


def labels_of(config: Mapping[str, Any], place: object) -> tuple[tuple[str, ...], str]:
    """The labels; or none, and the reason."""
    given = config.get("id2label") or dict(enumerate(config.get("label_names") or ()))
    names = {int(number): str(name) for number, name in given.items()}
    if sorted(names) == list(range(len(names))):
        return tuple(name for _, name in sorted(names.items())), ""
    # The user's code looks up either the output's number or the next, and nothing tells which.
    return (), (
        f"the id2label of {place} numbers its {len(names)} labels from {min(names)} to "
        f"{max(names)}, and outputs are numbered from 0. If {names[min(names)]!r} is the first "
        "output, its config.json will do as the file of labels"
    )


def activations_of(config: Mapping[str, Any]) -> tuple[Activation, ...]:
    return _ACTIVATIONS.get(config.get("problem_type"), ())
