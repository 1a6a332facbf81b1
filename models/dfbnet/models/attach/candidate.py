"""The parts of a possible exit, and the back end that they are tried on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from torch import Tensor, nn

from dfbnet.models.attach.answers import Answers

# A network's outputs for the first so many images of the traffic, some rows at a time.
Outputs: TypeAlias = Callable[[int], Iterator[Tensor]]


@dataclass(frozen=True, eq=False)
class Body:
    description: str
    # From the main stream's features at the fork to a row of features.
    network: nn.Module
    # The last layer that it came with, if that has as many classes as the main stream.
    own_head: nn.Module | None = None
    # The main stream's steps before the fork. 0 is the pixels.
    fork: int = 0
    int8: bool = False
    # A small network from elsewhere, which fine-tuning may improve.
    is_borrowed: bool = False


def in_int8(body: Body) -> Body:
    return replace(body, description=f"{body.description} in int8", int8=True)


@dataclass(frozen=True, eq=False)
class TimedBody:
    body: Body
    outputs: Outputs
    # As shares of the main stream's time: the body itself, and the trunk up to its fork.
    cost: float
    trunk_cost: float = 0


@dataclass(frozen=True, eq=False)
class BranchCandidate:
    timed: TimedBody
    # How its head was made.
    method: str
    # Fitting to all the images is put off until a candidate is kept.
    head: Callable[[], nn.Module]
    # For the last of the images in use, none of which had shaped the head that scored it.
    answers: Answers
    learns: bool = True

    @property
    def description(self) -> str:
        return f"{self.timed.body.description}, {self.method}"


class Bench(Protocol):
    """Runs networks on the back end, and in the precision, that will serve them."""

    offers_int8: bool
    # Of the main stream, whose time all costs are shares of.
    main_outputs: Outputs

    def measure(self, network: nn.Module, name: str, int8: bool) -> tuple[float, Outputs]:
        """The cost and outputs of a network that takes normalised images."""
