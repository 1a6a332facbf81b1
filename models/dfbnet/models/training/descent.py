"""Gradient descent: an epoch of it for `train`, and the step that the optimiser also takes."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.training.presets.preset import Phase


def descend(
    losses: Iterable[Tensor],
    steps: int,
    optimisers: Sequence[Optimizer],
    phase: Phase,
    epoch: int,
    scaler: torch.GradScaler | None = None,
) -> None:
    """`losses` makes each of its `steps` losses on demand. `epoch` counts within the phase."""
    for step, loss in enumerate(losses):
        take_step(loss, optimisers, phase.rate_share(epoch + step / steps), scaler)
    if not loss.isfinite():
        raise DfbnetError(
            f"training diverged in epoch {epoch + 1} of its phase: the loss is not finite"
        )


def take_step(
    loss: Tensor,
    optimisers: Sequence[Optimizer],
    rate_share: float,
    scaler: torch.GradScaler | None = None,
) -> None:
    scaler = scaler or torch.GradScaler(enabled=False)
    scaler.scale(loss).backward()
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = optimiser.defaults["lr"] * group.get("lr_scale", 1) * rate_share
        scaler.step(optimiser)
        optimiser.zero_grad()
    scaler.update()
