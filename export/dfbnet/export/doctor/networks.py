"""The networks that the doctor exports. None needs data or a download."""

from collections.abc import Callable
from functools import partial

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from dfbnet.engines.bundle.card import ModelCard, Preprocessing
from dfbnet.export.user_network import capture_network
from dfbnet.models import BUNDLED_CHECKPOINT
from dfbnet.models.attach.borrowed import View
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.networks.network import Normalise
from dfbnet.models.synthetic import synthetic_pixels, untrained_checkpoint
from dfbnet.models.training.presets.catalogue import find_preset

_PHOTO = Preprocessing(size=224, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD)
_CLASSES = 1000
_BRANCH_PIXELS = (128, 128)


def build_checkpoint(network: str) -> Checkpoint:
    """`network` is a name from `_NETWORKS`, or else a preset."""
    return _NETWORKS.get(network, partial(_untrained_preset, network))()


def _untrained_preset(name: str) -> Checkpoint:
    preset = find_preset(name)
    return untrained_checkpoint(preset.architecture, preset.preprocessing)


@torch.no_grad()
def _behind_a_branch(name: str) -> Checkpoint:
    """As `attach --branch-from resnet18` lays it out: the branch forks at the pixels."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        main = timm.create_model(name)
        branch = nn.Sequential(View(_PHOTO, _PHOTO, _BRANCH_PIXELS), timm.create_model("resnet18"))
    images = Normalise(_PHOTO)(synthetic_pixels(4, _PHOTO))
    for network in (main, branch):
        norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
        for norm in norms:
            # timm starts some at zero, and a GPU multiplies zeros faster than real weights.
            norm.weight.fill_(0.5)
            norm.momentum = 1
        if norms:
            network(images)
    labels = tuple(f"class {index}" for index in range(_CLASSES))
    card = ModelCard(name=name, labels=labels, preprocessing=_PHOTO, thresholds=(1, 0))
    return capture_network(card, [nn.Identity(), main], [branch, nn.Identity()])


_NETWORKS: dict[str, Callable[[], Checkpoint]] = {
    "dfb-cifar10": partial(Checkpoint.load, BUNDLED_CHECKPOINT),
    "resnet50": partial(_behind_a_branch, "resnet50"),
    "vit-b": partial(_behind_a_branch, "vit_base_patch16_224"),
}
