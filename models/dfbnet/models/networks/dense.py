"""The groups of DenseNet and DenseNet-BC (Huang et al., 2017)."""

import torch
from torch import Tensor, nn

from dfbnet.models.networks.architecture import Architecture, Group
from dfbnet.models.networks.layers import activation, convolution, halving


class DenseLayer(nn.Module):
    """Adds `growth` maps to all those that came before."""

    def __init__(self, inputs: int, growth: int, design: Architecture) -> None:
        super().__init__()
        layers = activation(inputs)
        if design.bottleneck:
            layers += [convolution(inputs, 4 * growth, 1), *activation(4 * growth)]
            inputs = 4 * growth
        self.grow = nn.Sequential(
            *layers, convolution(inputs, growth, 3), nn.Dropout(design.dropout)
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.grow(features)], dim=1)


def dense_group(
    design: Architecture, group: Group, inputs: int, depth: int
) -> tuple[nn.Module, int]:
    """The block at `depth`, from 0, and the channels that it puts out.

    It ends with its transition, so that a branch forks where the features are smallest.
    """
    growth = group.channels
    layers: list[nn.Module] = [
        DenseLayer(inputs + index * growth, growth, design) for index in range(group.blocks)
    ]
    channels = inputs + group.blocks * growth
    if depth + 1 < len(design.groups):
        kept = max(1, int(channels * design.compression))
        layers += [*activation(channels), convolution(channels, kept, 1), halving()]
        channels = kept
    return nn.Sequential(*layers), channels
