"""A temperature for each exit, fitted on held-out images at the end of training."""

import torch
from torch import Tensor
from torch.nn import functional

from dfbnet.models.networks.network import BranchyNetwork


@torch.no_grad()
def fit_temperatures(network: BranchyNetwork, logits: Tensor, classes: Tensor) -> Tensor:
    """Rescales each exit's last layer, so that its confidence means what it says.

    Label smoothing and distillation both distort it. Returns the rescaled logits.
    """
    candidates = torch.logspace(-2, 2, 161, base=2)
    rescaled = []
    for last, raw in zip(network.last_layers(), logits, strict=True):
        losses = torch.stack([functional.cross_entropy(raw * c, classes) for c in candidates])
        scale = float(candidates[losses.argmin()])
        last.weight.mul_(scale)
        last.bias.mul_(scale)
        rescaled.append(raw * scale)
    return torch.stack(rescaled)
