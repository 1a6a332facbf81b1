"""What the main stream and a branch said of each image, in memory that ignores the class count."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dfbnet.engines.errors import DfbnetError

# A head learns the classes that the traffic has, up to this many. All others share one column.
_MOST_COLUMNS = 1000
_SCALES = torch.logspace(-3, 3, 49, base=2)


@dataclass(frozen=True)
class Targets:
    """The main stream's answers, as the branches learn them."""

    classes: Tensor
    # For each class, its column of `logits`.
    column_of: Tensor
    logits: Tensor

    @classmethod
    def of(cls, logits: Iterable[Tensor], again: Iterable[Tensor]) -> Self:
        """Both give the same logits: a first pass finds the columns, and a second fills them."""
        tops, width = [], 0
        for rows in logits:
            if not rows.isfinite().all():
                raise DfbnetError(
                    "the model's scores are not finite; check its weights, or try --precision fp32"
                )
            tops.append(rows.argmax(dim=1))
            width = rows.shape[1]
        classes = torch.cat(tops)
        counts = classes.bincount(minlength=width)
        met = counts.argsort(descending=True, stable=True)[
            : min(_MOST_COLUMNS, len(classes.unique()))
        ]
        column_of = torch.full((width,), len(met))
        column_of[met] = torch.arange(len(met))
        return cls(classes, column_of, torch.cat([in_columns(rows, column_of) for rows in again]))

    def __len__(self) -> int:
        return len(self.classes)


def in_columns(logits: Tensor, column_of: Tensor) -> Tensor:
    """Log-probabilities, with the classes that share a column added up."""
    shares = logits.softmax(dim=1)
    summed = shares.new_zeros(len(shares), int(column_of.max()) + 1).index_add(1, column_of, shares)
    return summed.clamp(min=1e-30).log()


@dataclass(frozen=True)
class Answers:
    classes: Tensor
    confidences: Tensor
    # What the logits were multiplied by: one over the temperature.
    scale: float

    @classmethod
    def tempered(cls, logits: Iterable[Tensor], wanted: Tensor) -> Self:
        """At the temperature that makes the `wanted` classes likeliest.

        A confidence is then the chance that the main stream agrees, and is never raised further.
        """
        tops, confidences, likelihood = list[Tensor](), [], torch.zeros(len(_SCALES))
        for rows in logits:
            start = sum(map(len, tops))
            best, top = rows.max(dim=1, keepdim=True)
            gaps = rows - best
            totals = torch.stack([(gaps * scale).logsumexp(dim=1) for scale in _SCALES], dim=1)
            at_wanted = gaps.gather(1, wanted[start : start + len(rows), None])
            likelihood += (at_wanted * _SCALES - totals).sum(dim=0)
            tops.append(top[:, 0])
            confidences.append((-totals).exp())
        # A branch that made no mistake here would otherwise be sharpened without end.
        chosen = int((likelihood - _SCALES.log().square()).argmax())
        return cls(torch.cat(tops), torch.cat(confidences)[:, chosen], float(_SCALES[chosen]))

    def __len__(self) -> int:
        return len(self.classes)

    def last(self, count: int) -> Self:
        return type(self)(self.classes[-count:], self.confidences[-count:], self.scale)

    def gate_loss(self, wanted: Tensor) -> float:
        """The share of answers changed, averaged over every threshold. Lower is better.

        It is steadier than the speed-up at one bound, which rests on a handful of mistakes.
        """
        differs = self.classes != wanted[-len(self) :]
        surest_first = differs[self.confidences.argsort(descending=True, stable=True)]
        return float(surest_first.cumsum(dim=0).float().mean()) / len(self)
