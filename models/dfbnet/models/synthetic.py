"""Images and weights from a seed, for checks that must not depend on data or training."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.models.checkpoint import Checkpoint, Description
from dfbnet.models.networks.architecture import Architecture
from dfbnet.models.networks.builder import build_network


def synthetic_pixels(count: int, preprocessing: Preprocessing, seed: int = 0) -> Tensor:
    """Blotches, from coarse to fine. White noise would get much the same scores every time."""
    generator = torch.Generator().manual_seed(seed)
    images = []
    for index in range(count):
        detail = 2 + index % 8
        blotches = torch.rand(1, preprocessing.shape[2], detail, detail, generator=generator)
        images.append(functional.interpolate(blotches, preprocessing.cut, mode="bicubic"))
    return (torch.cat(images).clamp(0, 1) * 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()


@torch.no_grad()
def untrained_checkpoint(
    design: Architecture, preprocessing: Preprocessing, classes: int = 10, seed: int = 0
) -> Checkpoint:
    """Random weights, scaled so that scores differ widely by image, as trained ones do."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = build_network(design, classes, preprocessing)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    pixels = synthetic_pixels(32, preprocessing, seed + 1)
    network(pixels)
    for last, logits in zip(network.last_layers(), network.eval()(pixels), strict=True):
        scale = 1.5 / logits.std(dim=0)
        last.weight *= scale[:, None]
        last.bias.copy_((last.bias - logits.mean(dim=0)) * scale)
    description = Description(
        name="untrained",
        labels=tuple(f"class {index}" for index in range(classes)),
        preprocessing=preprocessing,
        thresholds=(0.5,) * len(network.heads),
        architecture=design,
    )
    return Checkpoint(description, network)
