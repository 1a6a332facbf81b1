"""What a job's output must keep to, and how densely a job of a given size is audited."""

import math
from dataclasses import dataclass
from typing import Self

from dfbnet.engines.budget.policy import default_goal
from dfbnet.engines.budget.rule import CONFIDENCE
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import Goal

# The stake, as a share of the largest for which a charge is finite.
_STAKE = 0.6
# stake * allowed = _LEAST_MARGIN * evidence + _GROWTH * sqrt(allowed). The cost of audits grows
# with the stake, and the share of the allowance that goes unused with 1 / stake.
_LEAST_MARGIN, _GROWTH = 2, 0.2
# Assumed where no certificate tells. It errs high: a revisit can add audits, but none is refunded.
_FLAGGED_SHARE = 0.1


@dataclass(frozen=True)
class Promise:
    goal: Goal
    # For each flag, the share of the images that is expected to raise it.
    flagged_shares: tuple[float, ...] = ()

    @classmethod
    def of(cls, bundle: Bundle) -> Self | None:
        if not (goal := default_goal(bundle)):
            return None
        shares = (_FLAGGED_SHARE,) * len(bundle.manifest.task.flags)
        if (proved := bundle.manifest.certificate) and len(proved.flags) == len(shares):
            shares = tuple((flag.flagged + 1) / (proved.tested + 1) for flag in proved.flags)
        return cls(goal, shares)

    @property
    def evidence(self) -> float:
        """The bound and each flag share the chance of being wrong, so all hold together."""
        return math.log((1 + len(self.flagged_shares)) / (1 - CONFIDENCE))

    @property
    def lost_per_kept(self) -> float:
        """The flags that may be lost for each that is kept. Up to 1, as a loss must be."""
        recall = self.goal.min_recall
        return min(1, (1 - recall) / recall) if recall else 0

    def expected_allowances(self, rows: int) -> list[float]:
        """The answers that may change, and then each flag's losses."""
        of_flags = (share * self.lost_per_kept for share in self.flagged_shares)
        return [max(1, rows) * share for share in (self.goal.bound, *of_flags)]

    def stake_for(self, rows: int) -> float:
        """The stake falls as a job grows, and depends on nothing that an audit finds."""
        allowed = min(self.expected_allowances(rows))
        return (_LEAST_MARGIN * self.evidence + _GROWTH * math.sqrt(allowed)) / allowed


def chance_for(stake: float) -> float:
    """The least chance of an audit that this stake needs."""
    chance = -math.expm1(-stake / _STAKE)
    return chance if chance < 0.9 else 1
