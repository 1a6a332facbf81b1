"""What a branch is to learn: the full model's answers, and how much each one matters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dfbnet.engines.runtime.task import Decisions, Task
from dfbnet.engines.runtime.tasks.filter import Filter
from dfbnet.engines.runtime.tasks.tagging import Tagging
from dfbnet.export.optimizer.scores import Outputs

# A softmax head learns the classes that the sample has, up to this many. All others share one
# column. Sigmoids do not compete, so each has its own.
MOST_COLUMNS = 1000
# Past this, a sigmoid has rounded to 0 or 1 for any purpose.
_LARGEST_LOGIT = 30
# One standard deviation of a raw output, in logits.
_LOGITS_PER_SPREAD = 1.5


@dataclass(frozen=True)
class Targets:
    # A fit's penalties are multiplied by this.
    restraint: ClassVar[float] = 1

    task: Task
    # The images' numbers in the sample.
    images: Sequence[int]
    decisions: Decisions
    # For each class, its column of `logits`.
    column_of: Tensor
    logits: Tensor

    @classmethod
    def of(cls, task: Task, logits: Outputs, images: Sequence[int]) -> "Targets":
        """A first pass finds the columns, and a second fills them."""
        if isinstance(task, Filter):
            return RuleTargets.for_rules(task, logits, images)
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

    def from_columns(self, weight: Tensor, bias: Tensor, is_added: bool) -> tuple[Tensor, Tensor]:
        """Turns an affine map to the columns into one to the logits, or that `is_added` to them."""
        bias = bias[self.column_of]
        if not is_added:
            # The classes of one column divide its probability evenly.
            bias = bias - self.column_of.bincount()[self.column_of].log()
        return weight[:, self.column_of], bias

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


@dataclass(frozen=True)
class RuleTargets(Targets):
    """A filter's. Its columns are the outputs that rules read, standardised to serve as logits.

    So a rule holds by degrees: an image that nearly passes teaches an exit almost as much as one
    that does, and those are few.
    """

    # A score has far more noise than a class, and the weights rest on few images.
    restraint = 8

    task: Filter
    # For each column: where it is in a row of outputs, its mean, and the size of one logit.
    places: Tensor
    means: Tensor
    units: Tensor

    @classmethod
    def for_rules(cls, task: Filter, outputs: Outputs, images: Sequence[int]) -> Self:
        places = torch.from_numpy(np.unique(task.columns))
        decided, read, width = [], [], 0
        for rows in outputs(images):
            decided.append(task.decide(rows.numpy()))
            read.append(rows[:, places])
            width = rows.shape[1]
        spreads, means = torch.std_mean(values := torch.cat(read), dim=0, correction=0)
        units = spreads.where(spreads > 0, 1) / _LOGITS_PER_SPREAD
        column_of = torch.zeros(width, dtype=torch.long).index_put(
            (places,), torch.arange(len(places))
        )
        logits = (values - means) / units
        return cls(task, images, np.concatenate(decided), column_of, logits, places, means, units)

    def in_columns(self, logits: Tensor) -> Tensor:
        values = logits[:, self.places.to(logits.device)]
        return (values - self.means.to(values)) / self.units.to(values)

    def from_columns(self, weight: Tensor, bias: Tensor, is_added: bool) -> tuple[Tensor, Tensor]:
        """The outputs that no rule reads are 0."""
        placed = functional.one_hot(self.places, len(self.column_of)).float()
        bias = bias * self.units + (0 if is_added else self.means)
        return (weight * self.units) @ placed, bias @ placed

    def rule_margins(self, logits: Tensor) -> Tensor:
        """By how much each rule holds, in logits."""
        columns = self.column_of[self.task.columns]
        values = (torch.from_numpy(self.task.values) - self.means[columns]) / self.units[columns]
        margins = logits[:, columns.to(logits.device)] - values.to(logits)
        return margins * logits.new_tensor(self.task.signs)

    def degrees(self, sharpness: float = 1) -> Tensor:
        """From 0 to 1, how surely each rule holds for each image."""
        return (sharpness * self.rule_margins(self.logits)).sigmoid()

    def weights(self) -> Tensor:
        return 1 + self.degrees().prod(dim=1) * float(self.task.flag_weights[0])

    def cross_entropy(self, logits: Tensor, wanted: Tensor, temperature: float = 1) -> Tensor:
        margins = (self.rule_margins(rows) / temperature for rows in (logits, wanted))
        return _binary_cross_entropy(*margins) * temperature**2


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
