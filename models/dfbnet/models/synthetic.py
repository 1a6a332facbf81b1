"""Images and weights from a seed, for checks that must not depend on data or training."""

from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.models.checkpoint import Checkpoint, CheckpointMetadata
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


def synthetic_images(size: int) -> Iterator[Image.Image]:
    """Wide, tall and small, for a model of this size. Fine grain tells resize filters apart."""
    random = np.random.default_rng(0)
    # Among these, some leave an odd margin, whatever the size.
    for extra in (61, 62, 63, 64, 65, size):
        shorter = 2 * size + 1 if extra % 3 else size // 2 + 1
        sides = (shorter, shorter + extra) if extra % 2 else (shorter + extra, shorter)
        blotches = Image.fromarray(random.integers(0, 192, (6, 6, 3), np.uint8)).resize(sides)
        grain = random.integers(0, 64, (*sides[::-1], 3))
        yield Image.fromarray((np.asarray(blotches) + grain).clip(0, 255).astype(np.uint8))


@torch.no_grad()
def untrained_checkpoint(
    design: Architecture, preprocessing: Preprocessing, classes: int = 10
) -> Checkpoint:
    """Random weights, scaled so that scores differ widely by image, as trained ones do."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = build_network(design, classes, preprocessing)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    pixels = synthetic_pixels(32, preprocessing, seed=1)
    network(pixels)
    for last, logits in zip(network.last_layers(), network.eval()(pixels), strict=True):
        scale = 1.5 / logits.std(dim=0)
        last.weight *= scale[:, None]
        last.bias.copy_((last.bias - logits.mean(dim=0)) * scale)
    description = CheckpointMetadata(
        name="untrained",
        labels=tuple(f"class {index}" for index in range(classes)),
        preprocessing=preprocessing,
        thresholds=(0.5,) * len(network.heads),
        architecture=design,
    )
    return Checkpoint(description, network)
