"""What training minimises: the sum of the exits' losses."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.models.networks.network import BranchyNetwork
from dfbnet.models.training.presets.preset import Phase, Preset

DISTILLATION_TEMPERATURE = 2.0


class Objective(nn.Module):
    """Pixels and classes to the loss. It holds only the layers that the phase runs.

    Only the `hard_share` of a batch that exit 1 does worst on goes further. The other images would
    teach the deep layers little, and those layers are nearly all of the cost.
    """

    def __init__(self, network: BranchyNetwork, phase: Phase, preset: Preset) -> None:
        super().__init__()
        stages: Sequence[nn.Module] = list(network.stages)
        heads = list(network.heads)
        if phase.trains == "main stream":
            stages, heads = [nn.Sequential(*stages)], heads[-1:]
        self._first_stage = nn.Sequential(network.normalise, stages[0])
        self._deep_stages = nn.ModuleList(stages[1:])
        self._heads = nn.ModuleList(heads)
        self._preset = preset

    def forward(self, pixels: Tensor, classes: Tensor) -> Tensor:
        first_head, *deep_heads = self._heads
        features = self._first_stage(pixels)
        first = first_head(features).float()
        first_losses = self._label_losses(first, classes)
        if not deep_heads:
            return first_losses.mean()

        # Batch norm needs two.
        count = max(2, math.ceil(self._preset.hard_share * len(pixels)))
        hard, easy = first_losses.argsort(descending=True).tensor_split([count])
        features, logits = features[hard], [first[hard]]
        for stage, head in zip(self._deep_stages, deep_heads, strict=True):
            features = stage(features)
            logits.append(head(features).float())
        return (first_losses[easy].sum() + self._joint_loss(logits, classes[hard])) / len(pixels)

    def _joint_loss(self, logits: Sequence[Tensor], classes: Tensor) -> Tensor:
        """Summed over the images. Branches also learn from the full model, but not the reverse."""
        *branches, full = logits
        loss = self._label_losses(full, classes).mean()
        for branch in branches:
            labelled = self._label_losses(branch, classes).mean()
            loss += torch.lerp(labelled, distillation_loss(branch, full), self._preset.distillation)
        return loss * len(classes)

    def _label_losses(self, logits: Tensor, classes: Tensor) -> Tensor:
        smoothing = self._preset.label_smoothing
        return functional.cross_entropy(
            logits, classes, label_smoothing=smoothing, reduction="none"
        )


def distillation_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    softening = DISTILLATION_TEMPERATURE
    taught = (teacher_logits.detach() / softening).softmax(dim=1)
    return functional.cross_entropy(logits / softening, taught) * softening**2
