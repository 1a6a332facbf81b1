"""Which candidates to keep, and in what order: those that save the most time on held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import numpy as np
from torch import Tensor

from dfbnet.engines.calibration.uncertified import expected_speedup
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.models.attach.candidate import BranchCandidate

_MOST_BRANCHES = 3
# The best pair need not hold the best single branch, so several plans are extended.
_BEAM = 4
# A longer plan that is faster by less than this may be so by chance.
_CLEAR_GAIN = 1.04


@dataclass(frozen=True)
class Plan:
    branches: tuple[BranchCandidate, ...]
    record: ExitAnswers
    # With the main stream alone as 1.
    costs: Costs
    speedup: float

    @classmethod
    def of(cls, candidates: Sequence[BranchCandidate], wanted: Tensor, changed: float) -> Self:
        """`changed` is the share of answers that may differ from `wanted`, the main stream's."""
        branches = sorted(candidates, key=lambda item: (item.timed.body.fork, item.timed.cost))
        count = min(len(wanted), *(len(item.answers) for item in branches))
        answers, main = [item.answers.last(count) for item in branches], wanted[-count:].numpy()
        # The main stream always answers, so its confidence and the fused class are never read.
        record = ExitAnswers(
            np.array([*(item.confidences.numpy() for item in answers), np.ones(count)]),
            np.array([*(item.classes.numpy() for item in answers), main, main]),
        )
        spent = np.cumsum([item.timed.cost for item in branches])
        early = spent + [item.timed.trunk_cost for item in branches]
        costs = Costs(np.array([*early, 1 + spent[-1], 1 + spent[-1]]), main_ms=1)
        return cls(tuple(branches), record, costs, expected_speedup(record, costs, changed))

    @property
    def learns(self) -> bool:
        return any(item.learns for item in self.branches)

    @property
    def exits_before_the_model(self) -> int:
        """How many come before any part of the model runs, or any copy of it."""
        return len(list(takewhile(lambda item: item.timed.body.is_borrowed, self.branches)))


def rank_plans(candidates: Sequence[BranchCandidate], wanted: Tensor, changed: float) -> list[Plan]:
    """Every plan that was tried. The one to keep comes first."""
    plans: dict[frozenset[BranchCandidate], Plan] = {}
    beam: list[frozenset[BranchCandidate]] = [frozenset()]
    for _ in range(_MOST_BRANCHES):
        longer = dict.fromkeys(
            chosen | {item} for chosen in beam for item in candidates if item not in chosen
        )
        for chosen in longer:
            plans[chosen] = Plan.of([c for c in candidates if c in chosen], wanted, changed)
        beam = sorted(longer, key=lambda chosen: -plans[chosen].speedup)[:_BEAM]
    return sorted(plans.values(), key=preference, reverse=True)


def preference(plan: Plan) -> float:
    return plan.speedup / _CLEAR_GAIN ** len(plan.branches)
