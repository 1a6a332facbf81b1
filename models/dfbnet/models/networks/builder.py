"""Builds the network that an `Architecture` describes."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.models.networks.architecture import Architecture, Group
from dfbnet.models.networks.dense import dense_group
from dfbnet.models.networks.layers import GlobalAverage, activation, convolution
from dfbnet.models.networks.network import BranchyNetwork
from dfbnet.models.networks.residual import residual_group

_GROUP_BUILDERS = {"residual": residual_group, "dense": dense_group}


def build_network(
    design: Architecture, classes: int, preprocessing: Preprocessing
) -> BranchyNetwork:
    # widths[n] and trunk[n] belong to the stem for n = 0, and to group n after that.
    stem = _stem(design)
    groups, widths = _groups(design, design.groups, design.stem_channels, after_groups=0)
    trunk = [stem, *groups]
    cuts = [0, *(branch.after_groups + 1 for branch in design.branches), len(trunk)]
    stages = [nn.Sequential(*trunk[start:end]) for start, end in pairwise(cuts)]
    heads = [
        build_head(design, branch.groups, widths[branch.after_groups], branch.after_groups, classes)
        for branch in design.branches
    ]
    heads.append(build_head(design, (), widths[-1], len(groups), classes))
    return BranchyNetwork(stages, heads, preprocessing)


def build_head(
    design: Architecture, groups: Sequence[Group], inputs: int, after_groups: int, classes: int
) -> nn.Sequential:
    """From features to logits, through any groups of its own."""
    layers, (*_, width) = _groups(design, groups, inputs, after_groups)
    if design.activates_first:
        layers += activation(width)
    return nn.Sequential(*layers, GlobalAverage(), nn.Flatten(), nn.Linear(width, classes))


def _stem(design: Architecture) -> nn.Module:
    width = design.stem_channels
    if design.large_stem:
        return nn.Sequential(convolution(3, width, 7, 2), *activation(width), nn.MaxPool2d(3, 2, 1))
    layers = [convolution(3, width, 3)]
    if design.stem_pool:
        layers.append(nn.MaxPool2d(2))
    if not design.activates_first:
        layers += activation(width)
    return nn.Sequential(*layers)


def _groups(
    design: Architecture, groups: Sequence[Group], inputs: int, after_groups: int
) -> tuple[list[nn.Module], list[int]]:
    """The modules, and the channels before the first and after each."""
    modules, widths = [], [inputs]
    for depth, group in enumerate(groups, start=after_groups):
        module, width = _GROUP_BUILDERS[design.family](design, group, widths[-1], depth)
        modules.append(module)
        widths.append(width)
    return modules, widths
