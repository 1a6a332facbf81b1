"""What every family of networks is made of."""

from torch import Tensor, nn


class GlobalAverage(nn.Module):
    """`AdaptiveAvgPool2d` would export shape arithmetic on the uint8 input, a risk in TensorRT."""

    def forward(self, features: Tensor) -> Tensor:
        return features.mean(dim=(2, 3))


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def halving() -> nn.Module:
    # On an odd map, runtimes agree about the last window only if padding is not counted.
    return nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)
