"""Which of a model's outputs holds its scores."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_softmax, softmax

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.questions import Question

Node = TypeVar("Node", bound=Hashable)

_SCORES = re.compile("logit|prob|score|softmax|pred", re.IGNORECASE)
_NO_SCORES = re.compile("pre.?logit|feat|embed|hidden|pool|aux", re.IGNORECASE)


@dataclass(frozen=True)
class ModelOutput:
    name: str
    # For one image. None if the output holds no numbers.
    shape: tuple[int, ...] | None
    # For one trial image.
    values: NDArray[Any] = field(compare=False)
    # A classifier reads it to make another output, so it holds features.
    feeds_another: bool = False
    ends_in_activation: bool = False
    # It holds only the top classes, and `shape` is that of the scores behind it.
    is_decision: bool = False

    @property
    def is_a_row(self) -> bool:
        return self.shape is not None and sum(side > 1 for side in self.shape) <= 1

    def is_activation_of(self, other: "ModelOutput") -> bool:
        if self.values.shape != other.values.shape:
            return False
        made = (function(other.values) for function in (softmax, expit, log_softmax))
        return any(np.allclose(self.values, item, rtol=1e-2, atol=1e-4) for item in made)

    def __str__(self) -> str:
        return repr(self.name) + "".join(f" [{side}]" for side in self.shape or ())


def choose_output(
    model: str, outputs: Sequence[ModelOutput], asked: str | None
) -> tuple[int, tuple[Question, ...]]:
    """`asked` is a name, or a position from 0. A tie goes to the likeliest, with a question."""
    names, listed = [item.name for item in outputs], ", ".join(map(str, outputs))
    if asked is not None:
        places = {str(place): place for place in range(len(names))}
        places |= {name: place for place, name in enumerate(names)}
        if asked not in places:
            raise DfbnetError(f"{model} has no output {asked!r}; its outputs are {listed}")
        if not outputs[places[asked]].is_a_row:
            raise DfbnetError(f"{outputs[places[asked]]} of {model} has no score for each class")
        return places[asked], ()
    if not (rows := [item for item in outputs if item.is_a_row]):
        raise DfbnetError(
            f"{model} is not a classifier: for one image it gives {listed}, and dfbnet needs a "
            "score for each class"
        )
    least = min(map(_doubts, rows))
    # A name or an activation makes one head likelier than another, and rules out neither.
    tied = sorted((item for item in rows if _doubts(item) == least), key=_hints)
    first, *others = _distinct(tied)
    question = Question(
        f"Scores: they may be in the output {' or '.join(map(str, (first, *others)))}. "
        "Pass --output-name",
        {"output_name": first.name},
    )
    return outputs.index(first), (question,) * bool(others)


def _distinct(outputs: Sequence[ModelOutput]) -> list[ModelOutput]:
    """Of logits and their probabilities, keeps the probabilities, which also show the task."""
    kept: list[ModelOutput] = []
    for item in outputs:
        if not any(
            np.array_equal(item.values, other.values) or other.is_activation_of(item)
            for other in kept
        ):
            kept = [*(other for other in kept if not item.is_activation_of(other)), item]
    return kept


def note_of_choice(outputs: Sequence[ModelOutput], taken: int) -> tuple[str, ...]:
    if not (others := [str(item) for place, item in enumerate(outputs) if place != taken]):
        return ()
    return (
        f"its scores are taken from the output {outputs[taken]}, and not from "
        f"{' or '.join(others)}; --output-name picks another",
    )


def read_by_a_classifier(
    last: Iterable[Node], parents: Callable[[Node], Iterable[Node]], weighs: Callable[[Node], bool]
) -> set[Node]:
    """All that lies before a product or a convolution, on the way to the nodes in `last`."""
    seen, waiting = set(), [(node, False) for node in last]
    while waiting:
        if (visit := waiting.pop()) not in seen:
            seen.add(visit)
            node, is_read = visit
            waiting += ((parent, is_read or weighs(node)) for parent in parents(node))
    return {node for node, is_read in seen if is_read}


def _doubts(output: ModelOutput) -> tuple[bool, ...]:
    """Reasons that the output does not hold the scores, the strongest first."""
    holds_features = all(_hints(output))
    return bool(_NO_SCORES.search(output.name)), holds_features, output.is_decision


def _hints(output: ModelOutput) -> tuple[bool, bool]:
    """Weaker reasons against the output."""
    looks_wrong = not (output.ends_in_activation or _SCORES.search(output.name))
    return looks_wrong, output.feeds_another
