"""A network cut up for inference. Export and the `torch` back end run these same modules."""

import torch
from torch import Tensor, nn

from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.runtime.task import Task
from dfbnet.models.folding import fold_in_modules
from dfbnet.models.networks.network import BranchyNetwork
from dfbnet.models.tracing.onnx_operator import copy_network

_DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16}


class Segment(nn.Module):
    """Returns (features, scores), or (scores,) where no segment follows."""

    def __init__(self, trunk: nn.Module, head: nn.Module, task: Task, forks: bool) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = head
        self.task = task
        self.forks = forks

    def forward(self, source: Tensor) -> tuple[Tensor, ...]:
        features = self.trunk(source)
        scores = self.task.scores(self.head(features).float())
        return (features, scores) if self.forks else (scores,)


class _InAnotherPrecision(nn.Module):
    """Features come and go in the precision of the chain's buffers."""

    def __init__(self, module: nn.Module, own: torch.dtype, outside: torch.dtype) -> None:
        super().__init__()
        # A copy, since a branch may share weights with the trunk.
        self.module = copy_network(module).to(own)
        self._own, self._outside = own, outside

    def forward(self, source: Tensor) -> Tensor:
        output: Tensor = self.module(source.to(self._own) if source.is_floating_point() else source)
        return output.to(self._outside)


def cut(
    network: BranchyNetwork,
    task: Task,
    precision: Precision,
    branches: Precision | None = None,
    full_model: Precision | None = None,
) -> tuple[list[Segment], Segment]:
    """The segments and the full model, which share one copy of the network.

    Features are in `precision`. So are the `branches` and the `full_model`, unless given.
    """
    network = copy_network(network)
    fold_in_modules(network.eval())
    network.requires_grad_(False)

    def computed_in(own: Precision | None, module: nn.Module, outside: Precision) -> nn.Module:
        if own in (None, precision):
            return module
        return _InAnotherPrecision(module, _DTYPES[own], _DTYPES[outside])

    first, *others = network.stages
    trunks: list[nn.Module] = [nn.Sequential(network.normalise, first), *others]
    *side, last = network.heads
    whole = computed_in(full_model, nn.Sequential(*trunks), precision)
    trunks = [computed_in(full_model, trunk, precision) for trunk in trunks]
    heads = [computed_in(branches, head, "fp32") for head in side]
    heads.append(computed_in(full_model, last, "fp32"))
    # Last, so that the copies above are made from fp32.
    network.to(_DTYPES[precision])
    segments = [
        Segment(trunk, head, task, forks=index < len(side)).eval()
        for index, (trunk, head) in enumerate(zip(trunks, heads, strict=True))
    ]
    return segments, Segment(whole, heads[-1], task, forks=False).eval()
