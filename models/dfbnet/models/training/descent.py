"""One epoch of gradient descent. `train` and the optimiser both learn through it."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.training.presets.recipe import Phase


def descend(
    losses: Iterable[Tensor],
    steps: int,
    optimisers: Sequence[Optimizer],
    phase: Phase,
    epoch: int,
    scaler: torch.GradScaler | None = None,
) -> None:
    """`losses` makes each of its `steps` losses on demand. `epoch` counts within the phase."""
    scaler = scaler or torch.GradScaler(enabled=False)
    for step, loss in enumerate(losses):
        scaler.scale(loss).backward()
        rate_share = phase.rate_share(epoch + step / steps)
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * rate_share
            scaler.step(optimiser)
            optimiser.zero_grad()
        scaler.update()
    if not loss.isfinite():
        raise DfbnetError(
            f"training diverged in epoch {epoch + 1} of its phase: the loss is not finite"
        )
