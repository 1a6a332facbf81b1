"""The paper's kind of branch: a small but complete residual network on the trunk's features."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from dfbnet.export.optimizer.candidates.distillation import Distillation
from dfbnet.export.optimizer.candidates.kind import Body, Candidate, Kind
from dfbnet.export.optimizer.forks import AsMaps, Fork
from dfbnet.export.optimizer.targets import Targets
from dfbnet.export.optimizer.teacher import Teacher, multiply_adds
from dfbnet.models.networks.architecture import Architecture, Group
from dfbnet.models.networks.builder import build_head
from dfbnet.models.networks.layers import activation, convolution, halving
from dfbnet.models.training.optimisers import muon_and_adam
from dfbnet.models.training.presets.recipe import Phase

_WIDEST_FIRST = (64, 32, 16)
# As a share of the main stream's work.
_BUDGET = 0.1
_LARGEST_MAP = 28
_LEARNING_RATE = 0.03
# With fewer to learn from, a branch that starts from nothing is no match for a pretrained one.
_IMAGES_TO_BEAT_A_SMALL_NETWORK = 5000


class NewBranches(Kind):
    def needs_all_the_images(self) -> bool:
        return bool(self._forks())

    def trained_branches(self, targets: Targets, best: Sequence[Candidate]) -> Iterator[Candidate]:
        teacher, distillation = self.context.teacher, Distillation(self.context, targets)
        phase = Phase(trains="branches", epochs=self.context.epochs, learning_rate=_LEARNING_RATE)
        for fork in self._forks():
            branch = _untrained(teacher, fork).to(teacher.device).train()
            optimisers = muon_and_adam(branch, _LEARNING_RATE)
            body = Body(f"a new branch, {fork.work:.0%} of the way", branch[:-1], fork=fork.steps)
            yield from distillation.candidates(body, branch[-1], optimisers, phase, "trained")

    def _forks(self) -> list[Fork]:
        context = self.context
        if context.small_networks and context.share.images < _IMAGES_TO_BEAT_A_SMALL_NETWORK:
            return []
        return list(context.scorer.pooled_features)


@torch.no_grad()
def _untrained(teacher: Teacher, fork: Fork) -> nn.Sequential:
    """The widest within the budget."""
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
