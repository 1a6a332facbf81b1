"""A job's first pass runs under the error budget, set to end with the bound already proved.

The budget earns less than the bound, by what the proof needs. So it closes the exits on files that
have drifted, which saves reading them again. The bound rests only on its least chance of an audit.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from dfbnet.engines.budget.rule import ErrorBudget, Terms, new_state
from dfbnet.engines.jobs.bound.evidence import JobEvidence
from dfbnet.engines.jobs.bound.promise import Promise, chance_for
from dfbnet.engines.runtime.thresholds import Thresholds

# starting balance = _STARTING_BALANCE * sqrt(slack / stake), and the rest of the slack is earned.
# A larger balance is left unused, and a smaller one makes the thresholds swing.
_STARTING_BALANCE = 0.55
# The budget is planned again whenever the job turns out larger by this factor.
_GROWTH = 1.1
# At such a stake every answer is audited, and a larger one would overflow the charge.
_MOST_STAKE = 10


@dataclass(frozen=True)
class Pace:
    """Where a job stands."""

    promise: Promise
    level: float
    rows: int
    kept: tuple[int, ...]
    # In changed answers, and then in each flag's losses.
    charges: tuple[float, ...]
    # The machines that continue from here, each with a share of the budget.
    machines: int = 1
    # How many of the rows earlier runs labelled.
    earlier_rows: int = 0

    @classmethod
    def of(cls, evidence: JobEvidence, level: float) -> Self:
        charges = evidence.charges / (evidence.stake * level)
        return cls(evidence.promise, level, evidence.rows, (*evidence.kept,), (*charges.tolist(),))

    @classmethod
    def at_start(cls, promise: Promise) -> Self:
        flags = len(promise.flagged_shares)
        return cls(promise, 1, 0, (0,) * flags, (0,) * (1 + flags))


class Pacer:
    def __init__(
        self, pace: Pace, base: Thresholds, lowest: Thresholds, least_chance: float
    ) -> None:
        self._pace, self._least_chance = pace, least_chance
        self._thresholds = base, lowest
        self._planned = 0
        self.stake, self.budget = self._budget_for(1)

    def expect(self, rows: int) -> None:
        """Plans for this many rows in the whole output. Too high an estimate may cost a revisit."""
        if rows > _GROWTH * self._planned:
            old, (self.stake, new) = self.budget, self._budget_for(rows)
            if self._planned:
                rise = (new.terms.cap - old.terms.cap) / 2
                new.state = old.state
                new.state.balance += rise
                for flag in new.state.flags:
                    flag.balance += rise
            self._planned, self.budget = rows, new

    @property
    def audits_all(self) -> bool:
        return self.budget.terms.audit_rate == 1 or not self.budget.level()

    def _budget_for(self, rows: int) -> tuple[float, ErrorBudget]:
        pace, promise = self._pace, self._pace.promise
        job_stake, allowed = promise.stake_for(rows), promise.expected_allowances(rows)
        stake = job_stake * pace.level
        slacks = [own - promise.evidence / stake for own in allowed]
        balance = _STARTING_BALANCE * math.sqrt(min(slacks) / stake)
        earned = [(slack - balance) / own for slack, own in zip(slacks, allowed, strict=True)]
        per_row = promise.goal.bound * earned[0]
        per_flag = promise.lost_per_kept * min(earned[1:], default=0)
        goal = replace(promise.goal, bound=per_row, min_recall=1 / (1 + per_flag))
        least = max(self._least_chance, chance_for(stake))
        terms = Terms(least, 2 * balance / pace.machines, min(stake, _MOST_STAKE))
        state = new_state(terms, len(pace.kept), is_certified=True)
        state.balance += (per_row * pace.rows - pace.charges[0]) / pace.machines
        for flag, kept, charges in zip(state.flags, pace.kept, pace.charges[1:], strict=True):
            flag.balance += (per_flag * kept - charges) / pace.machines
        state.limit_balances(terms.cap)
        return job_stake, ErrorBudget(goal, terms, state, *self._thresholds)
