"""The last step of training: temperatures and default thresholds, from held-out images."""

import torch
from torch import Tensor
from torch.nn import functional

from dfbnet.engines.evaluation.exit_answers import Classes, ExitAnswers
from dfbnet.engines.evaluation.paired import accuracy_losses, mean_and_standard_error
from dfbnet.engines.runtime.thresholds import Thresholds
from dfbnet.models.networks.network import BranchyNetwork

_STRICT_TO_LAX = (0.999, 0.998, 0.995, *(percent / 100 for percent in range(99, 49, -1)))
_FUSION_CHOICES = (0.0, 0.5, 0.75)
_ONE_SIDED_99 = 2.33


@torch.no_grad()
def fit_temperatures(network: BranchyNetwork, logits: Tensor, classes: Tensor) -> Tensor:
    """Rescales each exit's last layer, so that its confidence means what it says.

    Label smoothing and distillation both bend it. Returns the rescaled logits.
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


def choose_thresholds(record: ExitAnswers, truth: Classes, max_loss: float) -> Thresholds:
    """The laxest early threshold whose loss of accuracy is below `max_loss` with room to spare.

    All early exits share it: one number is hard to overfit, and after `fit_temperatures` it means
    the same at each.
    """

    def worst_loss(thresholds: Thresholds) -> float:
        _, answers = record.replay(thresholds)
        mean, error = mean_and_standard_error(accuracy_losses(answers, record.main_answers, truth))
        return mean + _ONE_SIDED_99 * error

    early_exits = record.exits - 1
    # Fusion changes many answers either way, so it must gain by more than chance. It is settled
    # first, so that the early exits can spend what it gains.
    chosen = min(((1.0,) * early_exits + (last,) for last in _FUSION_CHOICES), key=worst_loss)
    # With fewer images than this, seeing no loss at all would show nothing (the rule of three).
    if len(truth) * max_loss >= 3:
        for threshold in _STRICT_TO_LAX:
            laxer = (threshold,) * early_exits + chosen[-1:]
            if worst_loss(laxer) > max_loss:
                break
            chosen = laxer
    return chosen
