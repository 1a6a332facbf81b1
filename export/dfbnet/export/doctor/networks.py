"""The networks that the doctor times, with random weights. None needs data or a download."""

from typing import Any

import timm
import torch
from timm.layers.layer_scale import LayerScale
from torch import Tensor, nn

from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.engines.runtime.thresholds import leaving_at
from dfbnet.export.doctor import workloads
from dfbnet.export.doctor.workloads import Network
from dfbnet.export.int8.sample import BATCH
from dfbnet.export.optimizer.candidates.adapting import InputAdapter
from dfbnet.export.trial_graphs import TrialGraph, TrialGraphs
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.networks.network import Normalise
from dfbnet.models.segments import cut
from dfbnet.models.synthetic import synthetic_pixels
from dfbnet.models.tracing.capture import capture

_CLASSES = 1000


@torch.no_grad()
def random_checkpoint(model: Network, *branches: Network, classes: int = _CLASSES) -> Checkpoint:
    """With branches that fork at the pixels, as `optimize` lays them out, and closed exits."""
    preprocessing = workloads.PREPROCESSING
    images = Normalise(preprocessing)(synthetic_pixels(BATCH, preprocessing)).contiguous()
    *heads, full = (
        capture(untrained(item, images, classes), images[:2], str(item))
        for item in (*branches, model)
    )
    metadata = ModelMetadata(
        name=model.name,
        labels=tuple(f"class {index}" for index in range(classes)),
        preprocessing=preprocessing,
        thresholds=leaving_at(len(heads), len(heads) + 1),
    )
    stages = [*(full.part(0, 0) for _ in heads), full]
    return Checkpoint.of_captured(metadata, stages, [*heads, full.part(len(full.program.steps))])


def full_model_graph(graphs: TrialGraphs, checkpoint: Checkpoint, int8: bool) -> TrialGraph:
    metadata = checkpoint.description
    floats: Precision = "fp16" if graphs.dtype(int8) == torch.float16 else "fp32"
    _, module = cut(checkpoint.network, ONE_LABEL, floats)
    pixels, shapes = (
        synthetic_pixels(BATCH, metadata.preprocessing),
        [torch.Size([metadata.score_count])],
    )
    return graphs.prepare(metadata.name, module, pixels[:2], shapes, pixels if int8 else None)


@torch.no_grad()
def untrained(network: Network, images: Tensor, classes: int) -> nn.Module:
    size = (network.size, network.size)
    adapter = InputAdapter(workloads.PREPROCESSING, workloads.PREPROCESSING, size)
    return with_norm_statistics(nn.Sequential(adapter, at_its_size(network, classes)), images)


def at_its_size(network: Network, classes: int) -> nn.Module:
    built = seeded(network.name, classes)
    if hasattr(built, "set_input_size"):
        built.set_input_size(img_size=(network.size, network.size))  # type: ignore[operator]
    return built


def seeded(name: str, classes: int = _CLASSES) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network: Any = timm.create_model(name, num_classes=classes)
        # For a few classes MobileNet's start so large that fp16's rounding would fail the probes.
        network.get_classifier().reset_parameters()
    for layer in network.modules():
        # DINOv2's start so near zero that in fp16 every image would get the same scores.
        if isinstance(layer, LayerScale):
            nn.init.constant_(layer.gamma, 0.5)
    return network  # type: ignore[no-any-return]


@torch.no_grad()
def with_norm_statistics(network: nn.Module, images: Tensor) -> nn.Module:
    """Sets the batch norms' statistics from these images, so that no activation overflows fp16."""
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        # timm starts some at zero, and a GPU multiplies zeros faster than real weights.
        norm.weight.fill_(0.5)
        norm.momentum = 1
    if norms:
        network(images)
    return network.eval()
