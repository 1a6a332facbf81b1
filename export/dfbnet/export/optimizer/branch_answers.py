"""A branch's decisions and gates on held-out images, once its gate is calibrated."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dfbnet.engines.runtime.task import Confidences, Decisions, Floats, Tagging, Task
from dfbnet.export.optimizer.targets import Targets

_INVERSE_TEMPERATURES = torch.logspace(-3, 3, 49, base=2)
_SHARPNESSES = torch.logspace(-3, 4, 15, base=2)


@dataclass(frozen=True)
class BranchAnswers:
    """They are for the last so many of the targets."""

    decisions: Decisions
    confidences: Confidences
    # What each answer loses, by the task's risk; and by the weights of the flags that it misses.
    losses: Floats
    flag_losses: Floats | float = 0
    # The top probability is calibrated in the head's weights. Any other gate leaves the scores be.
    inverse_temperature: float = 1
    sharpness: float = 1

    @classmethod
    def calibrated(cls, logits: Iterable[Tensor], targets: Targets) -> Self:
        """At the scale that makes the main stream's answers likeliest.

        A gate is then the chance that the main stream agrees, and is never raised further.
        """
        task, main = targets.task, targets.decisions
        scales = _SHARPNESSES if isinstance(task, Tagging) else _INVERSE_TEMPERATURES
        decided, gates, likelihood = list[Decisions](), [], torch.zeros(len(scales))
        for rows in logits:
            wanted = main[sum(map(len, decided)) :][: len(rows)]
            # Where the logits are not finite, the branch is sure of nothing.
            rows = rows.where((is_finite := rows.isfinite().all(dim=1, keepdim=True)), 0)
            decided.append(task.decide(task.scores(rows).numpy()))
            own_gates, own_likelihood = _at_each_scale(task, rows, wanted, scales)
            gates.append(np.where(is_finite, own_gates, np.minimum(own_gates, 1 / rows.shape[1])))
            likelihood += own_likelihood
        # A branch that made no mistake here would otherwise be sharpened without end.
        best = int((likelihood - scales.log().square()).argmax())
        decisions, scale = np.concatenate(decided), float(scales[best])
        return cls(
            decisions,
            np.concatenate(gates)[:, best].copy(),
            task.losses(decisions, main, task.risk),
            (task.flagged(main) & ~task.flagged(decisions)) @ task.flag_weights,
            inverse_temperature=1 if isinstance(task, Tagging) else scale,
            sharpness=scale if isinstance(task, Tagging) else 1,
        )

    def __len__(self) -> int:
        return len(self.decisions)

    @property
    def gate_loss(self) -> float:
        """What is lost for each answer, averaged over every threshold. Lower is better.

        It is steadier than the speed-up at one bound, which rests on a handful of mistakes.
        """
        surest_first = (self.losses + self.flag_losses)[(-self.confidences).argsort(kind="stable")]
        return float(surest_first.cumsum().mean()) / len(self)


def _at_each_scale(
    task: Task, logits: Tensor, wanted: Decisions, scales: Tensor
) -> tuple[Confidences, Tensor]:
    """The gates, as (images, scales); and the log-likelihood of the wanted decisions."""
    if isinstance(task, Tagging):
        scores, each = task.scores(logits).numpy(), scales.tolist()
        likelihood = torch.tensor([task.log_likelihood(scores, wanted, scale) for scale in each])
        return np.stack([task.gate(scores, scale) for scale in each], 1), likelihood
    gaps = logits - logits.amax(dim=1, keepdim=True)
    gates = np.stack([task.gate(task.scores(gaps * scale).numpy()) for scale in scales], 1)
    # In logarithms, since the probability of the wanted class may underflow.
    totals = torch.stack([(gaps * scale).logsumexp(dim=1) for scale in scales], dim=1)
    return gates, (gaps.gather(1, torch.from_numpy(wanted)[:, None]) * scales - totals).sum(dim=0)
