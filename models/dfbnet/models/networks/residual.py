"""The groups of ResNet and Wide ResNet (He et al., 2016; Zagoruyko and Komodakis, 2016)."""

from torch import Tensor, nn

from dfbnet.models.networks.architecture import Architecture, Group
from dfbnet.models.networks.layers import activation, convolution, halving


class Block(nn.Module):
    """y = F(x) + x, where F is two 3x3 convolutions, or a narrow one between two 1x1."""

    def __init__(self, inputs: int, outputs: int, stride: int, design: Architecture) -> None:
        super().__init__()
        inner = max(1, outputs // 4) if design.bottleneck else outputs
        layers = [convolution(inputs, inner, 1), *activation(inner)] if design.bottleneck else []
        layers += [
            convolution(inner if design.bottleneck else inputs, inner, 3, stride),
            *activation(inner),
            nn.Dropout(design.dropout),
            convolution(inner, outputs, 1 if design.bottleneck else 3),
        ]
        shortcut: list[nn.Module] = []
        if stride > 1 and design.downsampling == "pool":
            shortcut = [halving(), convolution(inputs, outputs, 1)]
        elif stride > 1 or inputs != outputs:
            shortcut = [convolution(inputs, outputs, 1, stride)]

        if design.preactivation:
            layers = [*activation(inputs), *layers]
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


def residual_group(
    design: Architecture, group: Group, inputs: int, depth: int
) -> tuple[nn.Module, int]:
    """The group at `depth`, from 0, and the channels that it puts out."""
    first = Block(inputs, group.channels, 2 if depth else 1, design)
    rest = (Block(group.channels, group.channels, 1, design) for _ in range(group.blocks - 1))
    return nn.Sequential(first, *rest), group.channels
