"""The paper's kind of branch: a small but complete residual network on the trunk's features."""

import math

import torch
from torch import Tensor, nn

from dfbnet.models.attach.forks import AsMaps, Fork, multiply_adds
from dfbnet.models.attach.teacher import Teacher
from dfbnet.models.networks.architecture import Architecture, Group
from dfbnet.models.networks.builder import build_head
from dfbnet.models.networks.layers import activation, convolution, halving

_WIDEST_FIRST = (64, 32, 16)
# As a share of the main stream's work.
_BUDGET = 0.1
_LARGEST_MAP = 28


@torch.no_grad()
def new_branch(teacher: Teacher, fork: Fork) -> nn.Sequential:
    """The widest within the budget."""
    features = teacher.network.part(0, fork.steps)(teacher.example)
    budget = _BUDGET * multiply_adds(teacher.network, teacher.example)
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
