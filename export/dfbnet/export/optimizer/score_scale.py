"""The scale of an exit's logits at which its probabilities are the full model's, on average.

Only the images that leave at an exit show its probabilities, and which those are is known only once
there is a plan. So each candidate keeps a small table, of a few scales for each image.
"""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator
from torch import Tensor, nn

from dfbnet.engines.runtime.task import Decisions, Floats, Task
from dfbnet.engines.runtime.tasks.tagging import Tagging
from dfbnet.export.optimizer.targets import Targets

_OCTAVES = np.linspace(-3, 3, 13)
_FINE_SCALES: list[float] = torch.logspace(-2, 2, 33, base=2).tolist()
# A mean excess under this counts as 0. Saturated scores would otherwise be sharpened without end.
_NEGLIGIBLE = 0.001
# In logits. A threshold beyond it is passed always or never, at any scale.
_FURTHEST_PIVOT = 20


class Scale(nn.Module):
    shift: Tensor | None

    def __init__(self, factor: float, task: Task) -> None:
        """A tag's logit is scaled about its threshold, so the same tags are raised."""
        super().__init__()
        self._factor = factor
        shift = (1 - factor) * _pivots(task)
        self.register_buffer("shift", shift if shift.any() else None)

    def forward(self, logits: Tensor) -> Tensor:
        scaled = logits * self._factor
        return scaled if self.shift is None else scaled + self.shift


def closest_scale(logits: Iterable[Tensor], targets: Targets) -> tuple[float, float]:
    """The scale at which an exit's mean KL divergence from the full model is least, and that."""
    totals = torch.zeros(len(_FINE_SCALES))
    importance, start = targets.importance(), 0
    for own in logits:
        rows, start = slice(start, start + len(own)), start + len(own)
        wanted = targets.logits[rows]
        entropy = targets.cross_entropy(wanted, wanted)
        for place, scale in enumerate(_FINE_SCALES):
            if targets.task.spec.is_raw:
                # About the outputs' means, as their 0 is arbitrary.
                scaled = scale * targets.in_columns(own)
            else:
                scaled = targets.in_columns(Scale(scale, targets.task)(own))
            totals[place] += importance[rows] @ (targets.cross_entropy(scaled, wanted) - entropy)
    return _FINE_SCALES[int(totals.argmin())], float(totals.min()) / len(targets)


def at_each_scale(logits: Tensor, decisions: Decisions, targets: Targets, start: int) -> Floats:
    """Two tables of shape (images, scales), for the targets from `start` on.

    The first is the excess: how much more confident the top score is than the full model's score
    for that class (or its column of the targets). The second is `log(Task.missed_scores)`.
    """
    task, rows, top = targets.task, slice(start, start + len(logits)), logits.argmax(1, True)
    wanted, side = targets.logits[rows].gather(1, targets.column_of[top]), torch.ones(1)
    if task.spec.has_sigmoids:
        # Under its threshold, a lower score is more confident.
        wanted, side = wanted.sigmoid(), (logits - _pivots(task)).gather(1, top).sign()
    else:
        wanted = wanted.exp()
    table = np.empty((2, len(logits), len(_OCTAVES)))
    for place, octave in enumerate(_OCTAVES.tolist()):
        scores = task.scores(Scale(2**octave, task)(logits))
        table[0, :, place] = (side * (scores.gather(1, top) - wanted))[:, 0].numpy()
        table[1, :, place] = task.missed_scores(scores.numpy(), decisions, targets.decisions[rows])
    table[1] = np.log(np.maximum(table[1], 1e-45))
    return table


def unbiased_scale(excess: Floats) -> float:
    """The scale nearest to 1 at which these rows have no mean excess, or else the least excess."""
    octaves = np.linspace(_OCTAVES[0], _OCTAVES[-1], 601)
    bias = np.maximum(
        np.abs(PchipInterpolator(_OCTAVES, excess.mean(axis=0))(octaves)), _NEGLIGIBLE
    )
    return float(2 ** octaves[np.lexsort([np.abs(octaves), bias])[0]])


def at_scale(missed: Floats, scale: float) -> Floats:
    """Interpolates the second table, which is nearly linear in the scale, and undoes its log."""
    weights = [np.interp(scale, 2**_OCTAVES, unit) for unit in np.eye(len(_OCTAVES))]
    return np.asarray(np.exp(missed @ weights))


def _pivots(task: Task) -> Tensor:
    if not (isinstance(task, Tagging) and task.spec.is_multi_label):
        return torch.zeros(1)
    cutoffs = torch.from_numpy(task.cutoff_logits).float()
    return cutoffs.where(cutoffs.abs() < _FURTHEST_PIVOT, 0)
