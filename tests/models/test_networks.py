import pytest
import torch
from pydantic import ValidationError
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dfbnet.models.networks.architecture import Architecture, Branch
from dfbnet.models.networks.builder import build_network
from dfbnet.models.training.presets.catalogue import PRESETS
from helpers import PREPROCESSING
from networks import groups


def weightless(name, classes=10):
    preset = PRESETS[name]
    with torch.device("meta"):
        return build_network(preset.architecture, classes, preset.preprocessing).eval()


def depth(path):
    """As the literature counts it: without the 1x1 projections of the shortcuts."""
    layers = list(path.modules())
    convolutions = [m for m in layers if isinstance(m, nn.Conv2d) and m.kernel_size == (3, 3)]
    return len(convolutions) + sum(isinstance(m, nn.Linear) for m in layers)


@pytest.mark.parametrize("name", ["paper-cifar10", "paper-cifar100"])
def test_the_papers_paths_have_18_38_and_50_layers(name):
    network = weightless(name)
    assert [depth(network.path(index)) for index in range(3)] == [18, 38, 50]


def test_the_papers_full_model_is_wrn_50_n6_k6():
    full = weightless("paper-cifar10").path(-1)
    with FlopCounterMode(display=False) as counter:
        full(torch.empty(1, 56, 56, 3, device="meta"))
    assert round(sum(weight.numel() for weight in full.parameters()) / 1e6) == 81
    assert round(counter.get_total_flops() / 2e9, 1) == 11.9


@pytest.mark.parametrize(
    ("name", "pools", "strided_projections", "dropout"),
    [("paper-cifar10", 0, 3, 0), ("paper-cifar100", 3, 0, 0.3)],
)
def test_down_sampling_and_dropout(name, pools, strided_projections, dropout):
    layers = list(weightless(name).path(-1).modules())
    shapes = [(m.kernel_size, m.stride) for m in layers if isinstance(m, nn.Conv2d)]
    assert sum(isinstance(m, nn.AvgPool2d) for m in layers) == pools
    assert shapes.count(((1, 1), (2, 2))) == strided_projections
    assert {m.p for m in layers if isinstance(m, nn.Dropout)} == {dropout}


@pytest.mark.parametrize("downsampling", ["conv", "pool"])
@pytest.mark.parametrize("forks", [(), (2,), (0, 1, 2, 3)])
def test_any_number_of_exits(forks, downsampling):
    design = Architecture(
        stem_channels=4,
        groups=groups(4, 6, 8, 8),
        branches=[Branch(after_groups=fork, groups=groups(*[4] * (4 - fork))) for fork in forks],
        downsampling=downsampling,
    )
    network = build_network(design, 5, PREPROCESSING).eval()
    pixels = torch.rand(2, 12, 12, 3) * 255
    logits = network(pixels)
    assert [tuple(item.shape) for item in logits] == [(2, 5)] * (len(forks) + 1)
    for index, expected in enumerate(logits):
        torch.testing.assert_close(network.path(index)(pixels), expected)


def test_a_branch_must_be_complete():
    with pytest.raises(ValidationError, match="needs 2 groups"):
        Architecture(
            stem_channels=4,
            groups=groups(4, 8),
            branches=[Branch(after_groups=0, groups=groups(4))],
        )
