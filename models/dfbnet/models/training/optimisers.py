"""SGD for the paper's long runs, Muon with AdamW for short ones, and Adam for fine-tuning."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from dfbnet.models.training.presets.preset import Preset


class FilterMuon(Optimizer):
    """Muon (Jordan et al., 2024) for convolutions that feed a batch norm.

    `torch.optim.Muon` takes only matrices, and works in bfloat16, which most CPUs emulate.
    """

    def __init__(self, filters: Iterable[Tensor], lr: float) -> None:
        super().__init__(filters, {"lr": lr, "momentum": 0.6})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(weight.grad)
                nesterov = weight.grad.add(velocity, alpha=group["momentum"])
                # Batch norm cancels the scale, so holding it fixed takes the place of weight decay.
                weight.mul_(len(weight) ** 0.5 / weight.norm())
                update = _orthogonalise(nesterov.flatten(1)).view(weight.shape)
                weight.sub_(update, alpha=group["lr"])


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Three Newton-Schulz steps, which push every singular value towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.7750 * gram) @ matrix
    return matrix


class RelativeAdam(Adam):
    """For fine-tuning: each output channel moves in proportion to its own RMS at the start.

    Folded batch norms leave the channels of one layer orders of magnitude apart, and one learning
    rate would wipe out the small ones.
    """

    def __init__(self, weights: Sequence[Tensor], lr: float) -> None:
        super().__init__([w.requires_grad_() for w in weights], lr, betas=(0.9, 0.99), fused=True)
        self._scales = [
            weight.detach().square().mean(tuple(range(weight.ndim > 1, weight.ndim)), True).sqrt()
            for weight in weights
        ]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        weights = self.param_groups[0]["params"]
        before = [weight.clone() for weight in weights]
        super().step(closure)
        for weight, old, scale in zip(weights, before, self._scales, strict=True):
            torch.lerp(old, weight, scale, out=weight)


def make_optimisers(module: nn.Module, preset: Preset, rate: float) -> list[Optimizer]:
    decay = preset.weight_decay
    if preset.optimiser == "sgd":
        return [SGD(module.parameters(), rate, momentum=0.9, nesterov=True, weight_decay=decay)]
    return muon_and_adam(module, rate, decay)


def muon_and_adam(module: nn.Module, rate: float, weight_decay: float = 0) -> list[Optimizer]:
    weights = list(module.parameters())
    filters = [weight for weight in weights if weight.ndim == 4]
    others = [weight for weight in weights if weight.ndim != 4]
    return [FilterMuon(filters, rate), AdamW(others, rate / 8, weight_decay=weight_decay)]


def take_step(
    loss: Tensor, optimisers: Sequence[Optimizer], rate_share: float, scaler: torch.GradScaler
) -> None:
    """One step down the loss, at `rate_share` of each optimiser's full learning rate."""
    scaler.scale(loss).backward()
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = optimiser.defaults["lr"] * rate_share
        scaler.step(optimiser)
        optimiser.zero_grad()
    scaler.update()
