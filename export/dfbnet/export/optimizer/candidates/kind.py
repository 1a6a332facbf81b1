"""What a kind of candidate is given, and what it gives back."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, Self

from torch import nn

from dfbnet.engines.errors import DfbnetError, is_out_of_gpu_memory
from dfbnet.export.optimizer.branch_answers import BranchAnswers
from dfbnet.export.optimizer.candidates.ladder import SmallNetwork
from dfbnet.export.optimizer.costs import CostSource
from dfbnet.export.optimizer.result import BodyProfile
from dfbnet.export.optimizer.sample import Sample
from dfbnet.export.optimizer.scarce_flags import SearchShare
from dfbnet.export.optimizer.scores import Outputs, Scorer
from dfbnet.export.optimizer.targets import Targets
from dfbnet.export.optimizer.teacher import Teacher, multiply_adds
from dfbnet.export.optimizer.training_budget import TrainingBudget
from dfbnet.export.trial_graphs import TrialGraph

log = logging.getLogger(__name__)

# At this share of the full model's time, a body could not pay even if it answered nearly all.
TOO_EXPENSIVE = 0.8
# With this many for the search, training may win even where fitting a head does not.
_MANY_IMAGES = 5000


@dataclass(frozen=True, eq=False)
class Body:
    description: str
    # From the full model's features at the fork to a row of features.
    network: nn.Module
    # The last layer that it came with, if that has as many classes as the full model.
    own_head: nn.Module | None = None
    # The full model's steps before the fork. 0 is the pixels.
    fork: int = 0
    int8: bool = False
    # The name of a small pretrained network. Any other body is made of the model.
    small_network: str | None = None
    # The height that it resizes the image to.
    size: int | None = None
    # Its weights have been trained on the sample.
    is_tuned: bool = False
    is_the_whole_model: bool = False

    def in_int8(self) -> Self:
        return replace(self, description=f"{self.description} in int8", int8=True)


@dataclass(frozen=True, eq=False)
class PricedBody:
    body: Body
    outputs: Outputs
    # As shares of the full model's time: the body itself, and the trunk up to its fork.
    cost: float
    trunk_cost: float = 0
    # A body of stored features has neither.
    profile: BodyProfile | None = None
    graph: TrialGraph | None = None
    # Variants that are built only if this one shows promise.
    cheaper: Callable[[], Iterable["PricedBody"]] = tuple


class Head(Protocol):
    def __call__(self, images: int | None = None, /) -> nn.Module:
        """Fitted to all the targets, or to the first `images` of them."""


@dataclass(frozen=True, eq=False)
class Candidate:
    priced: PricedBody
    # How its head was made.
    method: str
    # Fitting to all the images is put off until a candidate is kept.
    head: Head
    # Held out: no image was used to fit the head that scored it.
    predictions: BranchAnswers
    is_fitted: bool = True

    @property
    def description(self) -> str:
        return f"{self.priced.body.description}, {self.method}"

    @property
    def disagreement(self) -> float:
        return float(self.predictions.losses.mean())


@dataclass(frozen=True)
class Context:
    teacher: Teacher
    sample: Sample
    scorer: Scorer
    share: SearchShare
    costs: CostSource
    small_networks: Sequence[SmallNetwork]
    budget: TrainingBudget

    @property
    def offers_int8(self) -> bool:
        return self.scorer.runner.target.no_int8_reason is None

    @property
    def has_many_images(self) -> bool:
        return self.share.images >= _MANY_IMAGES

    def work_of(self, body: Body) -> tuple[float, float]:
        """The multiply-adds of the body and of its trunk, as shares of the model's."""
        teacher = self.teacher
        trunk, whole = teacher.network.part(0, body.fork), max(1, teacher.multiply_adds)
        own = multiply_adds(body.network, trunk(teacher.example))
        return own / whole, multiply_adds(trunk, teacher.example) / whole

    def price(self, body: Body, known_cost: float | None = None) -> PricedBody:
        scorer, trunk = self.scorer, self.teacher.network.part(0, body.fork)
        ranges = scorer.int8_ranges if body.int8 else None
        graph = scorer.runner.prepare(nn.Sequential(trunk, body.network), body.description, ranges)
        own, of_trunk = self.work_of(body)
        profile = BodyProfile(
            small_network=body.small_network, size=body.size, work=own + of_trunk, int8=body.int8
        )
        cost = known_cost or self.costs.of_body(profile, graph)
        log.info("Priced %s: %.0f%% of the model's time", body.description, 100 * cost)
        # The trunk is not the branch's cost: an image that goes on needs it anyway.
        share = own / profile.work if body.fork else 1
        outputs = partial(scorer.outputs, graph)
        return PricedBody(body, outputs, cost * share, cost * (1 - share), profile, graph)

    def price_if_it_runs(self, body: Body, known_cost: float | None = None) -> Iterator[PricedBody]:
        """For a body that the user did not ask for: it is skipped if it fails."""
        try:
            yield self.price(body, known_cost)
        except DfbnetError as error:
            # A full GPU is no fault of this body, and the plan would be worse without it.
            if is_out_of_gpu_memory(error):
                raise
            log.warning("Not trying %s: %s", body.description, error)


@dataclass(frozen=True)
class TrainingSplit:
    """What a branch is trained on, and evaluated on."""

    training: Targets
    # The frozen candidates' targets, of which the last are held out.
    compared: Targets
    held_out: Targets


@dataclass(frozen=True)
class Kind:
    """A kind of candidate overrides either way of offering one, or both."""

    context: Context

    def frozen_bodies(self) -> Iterable[PricedBody]:
        """Heads compete for each of these, and the plan is chosen among the winners."""
        return ()

    def trained_branches(self, split: TrainingSplit) -> Iterable[Candidate]:
        """Candidates that are trained from scratch, for a plan with no small network."""
        return ()

    def needs_many_images(self) -> bool:
        """Whether this kind gains by training, even if no frozen body does by a fitted head."""
        return False
