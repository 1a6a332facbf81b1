"""A network cut up for inference. Export and the `torch` back end run these same modules."""

import copy

import torch
from torch import Tensor, nn

from dfbnet.engines.bundle.manifest import Precision
from dfbnet.models.folding import fold_in_modules
from dfbnet.models.networks.network import BranchyNetwork

_DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16}


class Segment(nn.Module):
    """Returns (features, scores), or (scores,) where no segment follows."""

    def __init__(self, trunk: nn.Module, head: nn.Module, forks: bool) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = head
        self.forks = forks

    def forward(self, source: Tensor) -> tuple[Tensor, ...]:
        features = self.trunk(source)
        scores = self.head(features).float().softmax(dim=1)
        return (features, scores) if self.forks else (scores,)


class _InFloat32(nn.Module):
    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.branch(features.float())
        return logits


def cut(
    network: BranchyNetwork, precision: Precision, branch_precision: Precision | None = None
) -> tuple[list[Segment], Segment]:
    """The segments and the main stream, which share one copy of the network."""
    network = copy.deepcopy(network)
    fold_in_modules(network.eval())
    network.requires_grad_(False)
    *branches, last = network.heads
    if (precision, branch_precision) == ("fp16", "fp32"):
        # Copies, since a branch may share weights with the trunk.
        branches = [_InFloat32(copy.deepcopy(branch)) for branch in branches]
    network.to(_DTYPES[precision])
    first, *others = network.stages
    trunks = [nn.Sequential(network.normalise, first), *others]
    segments = [
        Segment(trunk, head, forks=trunk is not trunks[-1]).eval()
        for trunk, head in zip(trunks, (*branches, last), strict=True)
    ]
    return segments, Segment(nn.Sequential(*trunks), last, forks=False).eval()
