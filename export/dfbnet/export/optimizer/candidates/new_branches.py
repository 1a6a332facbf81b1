"""The paper's kind of branch: a small but complete residual network on the trunk's features."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dfbnet.export.optimizer.candidates.distillation import distil
from dfbnet.export.optimizer.candidates.heads import with_head
from dfbnet.export.optimizer.candidates.kind import (
    Body,
    Candidate,
    Kind,
    TrainingSplit,
)
from dfbnet.export.optimizer.candidates.student import Student
from dfbnet.export.optimizer.forks import AsMaps, Fork
from dfbnet.export.optimizer.targets import Targets
from dfbnet.export.optimizer.teacher import Teacher, multiply_adds
from dfbnet.models.networks.architecture import Architecture, Group
from dfbnet.models.networks.builder import build_head
from dfbnet.models.networks.layers import activation, convolution, halving
from dfbnet.models.training.optimisers import muon_and_adam

_WIDEST_FIRST = (64, 32, 16)
# As a share of the full model's work.
_BUDGET = 0.1
_LARGEST_MAP = 28
_LEARNING_RATE = 0.03


class NewBranches(Kind):
    def needs_many_images(self) -> bool:
        return bool(self._forks())

    def trained_branches(self, split: TrainingSplit) -> Iterator[Candidate]:
        context, forks = self.context, self._forks()
        for place, fork in enumerate(forks):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                branch = _untrained(context.teacher, fork).train()
            if context.teacher.task.spec.is_raw:
                branch[-1] = nn.Sequential(branch[-1], _InRawUnits(split.training))
            body = Body(
                f"a new branch, {fork.work:.0%} of the way",
                branch[:-1],
                fork=fork.steps,
                is_tuned=True,
            )
            student, share = partial(self._student, branch, split), 1 / (len(forks) - place)
            if head := distil(context, split, body, student, "trained", share):
                yield with_head(context.price(body), head, split.held_out, "trained")

    def _student(
        self, branch: nn.Sequential, split: TrainingSplit
    ) -> tuple[Student, list[Optimizer]]:
        student = Student.untrained(self.context, branch[:-1], branch[-1], split)
        return student, muon_and_adam(student, _LEARNING_RATE)

    def _forks(self) -> list[Fork]:
        context = self.context
        # With fewer, a branch trained from scratch is no match for a pretrained one.
        if context.small_networks and not context.has_many_images:
            return []
        return list(context.scorer.pooled_features)


class _InRawUnits(nn.Module):
    """A filter's branch learns standardised outputs, so that one learning rate suits any units."""

    units: Tensor
    means: Tensor

    def __init__(self, targets: Targets) -> None:
        super().__init__()
        columns = targets.logits.shape[1]
        units, means = targets.from_columns(torch.ones(1, columns), torch.zeros(columns), False)
        self.register_buffer("units", units)
        self.register_buffer("means", means)

    def forward(self, standardised: Tensor) -> Tensor:
        return standardised * self.units + self.means


@torch.no_grad()
def _untrained(teacher: Teacher, fork: Fork) -> nn.Sequential:
    """The widest branch within the budget."""
    features = teacher.network.part(0, fork.steps)(teacher.example)
    budget = _BUDGET * teacher.multiply_adds
    for width in _WIDEST_FIRST:
        branch = _build(AsMaps(fork.layout), features, width, teacher.classes).eval()
        if multiply_adds(branch, features) <= budget:
            break
    return branch


def _build(as_maps: AsMaps, features: Tensor, width: int, classes: int) -> nn.Sequential:
    """One block at each resolution that is left, after pooling a large map down."""
    _, channels, *sides = as_maps(features).shape
    pools = max(0, math.ceil(math.log2(min(sides) / _LARGEST_MAP)))
    count = max(1, int(math.log2(min(sides) / 2**pools / 2)))
    groups = tuple(Group(channels=width * 2**index, blocks=1) for index in range(count))
    design = Architecture(stem_channels=width, groups=groups, downsampling="pool")
    return nn.Sequential(
        as_maps,
        *(halving() for _ in range(pools)),
        convolution(channels, width, 1),
        *activation(width),
        *build_head(design, groups, width, 0, classes),
    )
