"""Which of the trained branches to keep: those that save the most time on held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dfbnet.engines.calibration.uncertified import fastest_within
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.thresholds import Thresholds
from dfbnet.models.attach.candidate import BranchCandidate

# Plans are compared over several, since any one rests on a handful of changed answers.
DISAGREEMENTS = (0.01, 0.015, 0.02, 0.025, 0.03)
# Sharper scores make confidence a matter of the margin over the runner-up, and not of a long tail.
_SHARPNESS = (1, 1.5, 2)
# A plan that is faster by less than this may be so by chance.
_CLEAR_GAIN = 1.04


@dataclass(frozen=True)
class Plan:
    options: tuple[BranchCandidate, ...]
    record: ExitAnswers
    # With the main stream alone as 1.
    costs: Costs
    # By the share of answers that may change: the fastest thresholds, and their speed-up.
    fastest: dict[float, tuple[Thresholds, float]]

    @classmethod
    def of(cls, options: Sequence[BranchCandidate], main_logits: Tensor) -> Self:
        logits = [item.held_out_logits[-len(main_logits) :] for item in options]
        record = ExitAnswers.from_scores(torch.stack([*logits, main_logits]).softmax(dim=2).numpy())
        branches = np.cumsum([item.cost for item in options])
        to_the_end = 1 + branches[-1]
        early = branches + [item.trunk_cost for item in options]
        costs = Costs(np.array([*early, to_the_end, to_the_end]), main_ms=1)
        return cls(tuple(options), record, costs, fastest_within(record, costs, DISAGREEMENTS))

    @property
    def speedup(self) -> float:
        return float(np.mean([speedup for _, speedup in self.fastest.values()]))

    @property
    def agreement(self) -> float:
        """Of the first exit with the main stream."""
        return float(np.mean(self.record.classes[0] == self.record.main_answers))


def rank_plans(options: Sequence[BranchCandidate], main_logits: Tensor) -> list[Plan]:
    """Each branch alone and, if it is worth it, the best pair. The best comes first."""
    main_logits = main_logits[-min(len(item.held_out_logits) for item in options) :]
    alone = [
        max((Plan.of([_sharper(item, by)], main_logits) for by in _SHARPNESS), key=_speedup)
        for item in sorted(options, key=lambda item: (item.fork, item.cost))
    ]
    pairs = [Plan.of(a.options + b.options, main_logits) for a, b in combinations(alone, 2)]
    alone.sort(key=_speedup, reverse=True)
    fastest = alone[0].speedup
    # Batches and int8 make a branch cheaper than it was timed, but nothing makes it agree more.
    alone.sort(key=lambda plan: -plan.agreement if plan.speedup * _CLEAR_GAIN > fastest else 0)
    worthy = [plan for plan in pairs if plan.speedup > _CLEAR_GAIN * fastest]
    return [max(worthy, key=_speedup), *alone] if worthy else alone


def _speedup(plan: Plan) -> float:
    return plan.speedup


@torch.no_grad()
def _sharper(option: BranchCandidate, factor: float) -> BranchCandidate:
    classifier = torch.nn.Linear(option.classifier.in_features, option.classifier.out_features)
    classifier.weight.copy_(option.classifier.weight * factor)
    classifier.bias.copy_(option.classifier.bias * factor)
    return replace(option, classifier=classifier, held_out_logits=option.held_out_logits * factor)
