"""The networks that the doctor times, with random weights. None needs data or a download."""

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.runtime.task import ONE_LABEL
from dfbnet.export.doctor.parts import Part
from dfbnet.export.doctor.workloads import Network
from dfbnet.export.int8.sample import BATCH
from dfbnet.export.optimizer.candidates.adapting import InputAdapter
from dfbnet.export.trial_graphs import TrialGraph, TrialGraphs
from dfbnet.models.networks.network import Normalise
from dfbnet.models.segments import Segment
from dfbnet.models.synthetic import synthetic_pixels
from dfbnet.models.tracing.capture import capture

PHOTO = Preprocessing(size=224, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD)


@torch.no_grad()
def prepare_part(graphs: TrialGraphs, part: Part) -> TrialGraph:
    """As `optimize` lays out a branch that forks at the pixels."""
    pixels, normalise = synthetic_pixels(BATCH, PHOTO), Normalise(PHOTO)
    images = normalise(pixels).contiguous()
    head = capture(untrained(part.network, images), images[:2], str(part.network))
    shapes = [images.shape[1:]] * (not part.is_last) + [head(images[:1]).shape[1:]]
    dtype = graphs.dtype(part.network.int8)
    segment = Segment(
        nn.Identity() if part.segment else normalise, head, ONE_LABEL, not part.is_last
    )
    inputs = images.to(dtype) if part.segment else pixels
    ranges = inputs if part.network.int8 else None
    return graphs.prepare(
        str(part.network), segment.to(dtype).eval(), inputs[:2], shapes, ranges, part.segment
    )


@torch.no_grad()
def untrained(network: Network, images: Tensor) -> nn.Module:
    size = (network.size, network.size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        built = timm.create_model(network.name)
    if hasattr(built, "set_input_size"):
        built.set_input_size(img_size=size)  # type: ignore[operator]
    whole = nn.Sequential(InputAdapter(PHOTO, PHOTO, size), built)
    norms = [layer for layer in whole.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        # timm starts some at zero, and a GPU multiplies zeros faster than real weights.
        norm.weight.fill_(0.5)
        norm.momentum = 1
    if norms:
        whole(images)
    return whole
