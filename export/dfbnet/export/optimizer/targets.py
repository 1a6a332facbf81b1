"""What a branch is to learn: the full model's answers, and how much each one matters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dfbnet.engines.runtime.task import Decisions, Task
from dfbnet.engines.runtime.tasks.tagging import Tagging
from dfbnet.export.optimizer.scores import Outputs

# A softmax head learns the classes that the sample has, up to this many. All others share one
# column. Sigmoids do not compete, so each has its own.
MOST_COLUMNS = 1000
# Past this, a sigmoid has rounded to 0 or 1 for any purpose.
_LARGEST_LOGIT = 30


@dataclass(frozen=True)
class Targets:
    task: Task
    # The images' numbers in the sample.
    images: Sequence[int]
    decisions: Decisions
    # For each class, its column of `logits`.
    column_of: Tensor
    logits: Tensor

    @classmethod
    def of(cls, task: Task, logits: Outputs, images: Sequence[int]) -> Self:
        """A first pass finds the columns, and a second fills them."""
        decided, classes = [], 0
        for rows in logits(images):
            decided.append(task.decide(task.scores(rows).numpy()))
            classes = rows.shape[1]
        decisions = np.concatenate(decided)
        unfilled = cls(task, images, decisions, _columns(task, decisions, classes), torch.empty(0))
        filled = torch.cat([unfilled.in_columns(rows) for rows in logits(images)])
        return replace(unfilled, logits=filled)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, part: slice | Tensor) -> Self:
        rows = np.arange(len(self))[part if isinstance(part, slice) else part.numpy()]
        images, decisions = [self.images[row] for row in rows.tolist()], self.decisions[rows]
        return replace(self, images=images, decisions=decisions, logits=self.logits[part])

    def in_columns(self, logits: Tensor) -> Tensor:
        """For a softmax these are log-probabilities, with the classes of a column added up."""
        if self.task.spec.has_sigmoids:
            return logits.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        scores, column_of = self.task.scores(logits), self.column_of.to(logits.device)
        summed = scores.new_zeros(len(scores), int(self.column_of.max()) + 1)
        return summed.index_add(1, column_of, scores).clamp(min=1e-30).log()

    def weights(self) -> Tensor:
        """A weight of at least 1 for each image. Images with a rare flag weigh the most."""
        weights = self.logits.new_ones(len(self))
        if isinstance(task := self.task, Tagging):
            chances = self._margins(task, self.logits)[:, task.flag_tests].sigmoid()
            weights += chances @ weights.new_tensor(task.flag_weights)
        return weights

    def importance(self) -> Tensor:
        """The weights, with a mean of 1."""
        return (weights := self.weights()) / weights.mean()

    def cross_entropy(self, logits: Tensor, wanted: Tensor, temperature: float = 1) -> Tensor:
        """Each row's loss, summed over the parts of the decision. It is least at `wanted`.

        A higher `temperature` gives more weight to the classes that are not on top.
        """
        task, losses = self.task, logits.new_zeros(len(logits))
        if not task.spec.is_multi_label:
            softened = (wanted / temperature).softmax(dim=1)
            losses = functional.cross_entropy(logits / temperature, softened, reduction="none")
            losses = losses * temperature**2
        if task.spec.kind == "top-sigmoid":
            # The top class ignores the level of the scores, which the user still reads.
            losses = losses + _binary_cross_entropy(logits, wanted)
        if isinstance(task, Tagging):
            margins = (self._margins(task, rows) for rows in (logits, wanted))
            losses = losses + _binary_cross_entropy(*margins)
        return losses

    def _margins(self, task: Tagging, logits: Tensor) -> Tensor:
        """By how much each of the task's tests passes."""
        columns = self.column_of[task.tested].to(logits.device)
        own = logits[:, columns]
        for test in np.flatnonzero(task.on_top | (not task.spec.has_sigmoids)).tolist():
            others = logits.index_fill(1, columns[test], -torch.inf)
            own[:, test] -= others.logsumexp(dim=1)
        return own - logits.new_tensor(task.cutoff_logits.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT))


def _columns(task: Task, decisions: Decisions, classes: int) -> Tensor:
    if task.spec.has_sigmoids:
        return torch.arange(classes)
    counts = torch.from_numpy(np.bincount(task.top(decisions), minlength=classes))
    # A flag's class may never be on top.
    counts[[flag.class_id for flag in task.spec.flags]] += len(decisions)
    columns = min(MOST_COLUMNS, int(counts.count_nonzero()))
    column_of = torch.full((classes,), columns)
    column_of[counts.argsort(descending=True, stable=True)[:columns]] = torch.arange(columns)
    return column_of


def _binary_cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    losses = functional.binary_cross_entropy_with_logits(logits, wanted.sigmoid(), reduction="none")
    return losses.sum(dim=1)
