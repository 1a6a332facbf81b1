"""Builds the residual network that an `Architecture` describes."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from dfbnet.engines.schema import Preprocessing
from dfbnet.models.architecture import Architecture, Group
from dfbnet.models.network import BranchyNetwork


class Block(nn.Module):
    """y = F(x) + x, where F is two 3x3 convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int, design: Architecture) -> None:
        super().__init__()
        layers = [
            _conv(inputs, outputs, 3, stride),
            *_activate(outputs),
            nn.Dropout(design.dropout),
            _conv(outputs, outputs, 3),
        ]
        shortcut: list[nn.Module] = []
        if stride > 1 and design.downsampling == "pool":
            # On an odd map, runtimes agree about the last window only if padding is not counted.
            pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)
            shortcut = [pool, _conv(inputs, outputs, 1)]
        elif stride > 1 or inputs != outputs:
            shortcut = [_conv(inputs, outputs, 1, stride)]

        if design.preactivation:
            layers = [*_activate(inputs), *layers]
        else:
            layers.append(nn.BatchNorm2d(outputs))
            if shortcut:
                shortcut.append(nn.BatchNorm2d(outputs))
        self.residual = nn.Sequential(*layers)
        self.shortcut = nn.Sequential(*shortcut)
        self.finish = nn.Identity() if design.preactivation else nn.ReLU(inplace=True)

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.finish(self.residual(features) + self.shortcut(features))
        return output


class GlobalAverage(nn.Module):
    """`AdaptiveAvgPool2d` would export shape arithmetic on the uint8 input, a risk in TensorRT."""

    def forward(self, features: Tensor) -> Tensor:
        return features.mean(dim=(2, 3))


def build_network(
    design: Architecture, classes: int, preprocessing: Preprocessing
) -> BranchyNetwork:
    # widths[n] and trunk[n] belong to the stem for n = 0, and to group n after that.
    widths = [design.stem_channels, *(group.channels for group in design.groups)]
    trunk = [_stem(design), *_groups(design, design.groups, widths[0], after_groups=0)]
    cuts = [0, *(branch.after_groups + 1 for branch in design.branches), len(trunk)]
    stages = [nn.Sequential(*trunk[start:end]) for start, end in pairwise(cuts)]
    heads = [
        nn.Sequential(
            *_groups(design, branch.groups, widths[branch.after_groups], branch.after_groups),
            *_classifier(design, branch.groups[-1].channels, classes),
        )
        for branch in design.branches
    ]
    heads.append(nn.Sequential(*_classifier(design, widths[-1], classes)))
    return BranchyNetwork(stages, heads, preprocessing)


def _stem(design: Architecture) -> nn.Module:
    layers = [_conv(3, design.stem_channels, 3)]
    if design.stem_pool:
        layers.append(nn.MaxPool2d(2))
    if not design.preactivation:
        layers += _activate(design.stem_channels)
    return nn.Sequential(*layers)


def _groups(
    design: Architecture, groups: Sequence[Group], inputs: int, after_groups: int
) -> list[nn.Module]:
    built: list[nn.Module] = []
    for depth, group in enumerate(groups, start=after_groups):
        first = Block(inputs, group.channels, 2 if depth else 1, design)
        rest = (Block(group.channels, group.channels, 1, design) for _ in range(group.blocks - 1))
        built.append(nn.Sequential(first, *rest))
        inputs = group.channels
    return built


def _classifier(design: Architecture, inputs: int, classes: int) -> list[nn.Module]:
    pooled = [GlobalAverage(), nn.Flatten(), nn.Linear(inputs, classes)]
    return [*_activate(inputs), *pooled] if design.preactivation else pooled


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _activate(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
