"""The error budget's rule. It touches no tensor, file or clock, so stored scores can replay it.

Every answer earns the bound X, up to a cap B. An early answer is audited with probability pi, and
its image then gets the full model's answer. An audit that finds a change is charged

    c = -log(1 - (1 - exp(-lam)) / pi) / lam - 1

which is the c for which (1 - pi) exp(lam) + pi exp(-lam c) = 1. So exp(lam (changed - charges)) is
a martingale, whatever the traffic: only the audits' draws are random. By Ville's inequality it
stays under 20 for ever, with 95% confidence. No answer leaves early on an empty balance, so

    changed <= X n + B + log(20) / lam + 1 + the answers given while an audit is pending

A loss that is a fraction pays that share of c, which keeps this true, as exp is convex. A flag has
a balance of its own, in lost flags, and earns (1 - R) / R for each flag that is kept.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from msgspec import Struct

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.runtime.thresholds import Thresholds

CONFIDENCE = 0.95

# p, the minimum audit rate. The cap and the slack are proportional to 1 / p.
# Flags are rare, so their p is the highest that keeps most of the speed-up.
_AUDIT_RATE, _FLAG_AUDIT_RATE = 0.025, 0.04
# A tighter bound X earns more slowly, so p grows by sqrt(_REFERENCE_BOUND / X): lighter charges.
_REFERENCE_BOUND = 0.02
# B = _CAP_IN_AUDITS / p, so that one unlucky audit does not close the exits.
_CAP_IN_AUDITS = 3.75
# lam = _STAKE * p, and a charge is finite for lam < p. More gives less slack, and larger charges.
_STAKE = 0.6
# pi = clip(sqrt(_EFFORT * p * risk / (1 - risk / limit)), p, 1), where risk = 1 - gate. For a given
# number of audits, the charges vary least if pi is proportional to sqrt(risk).
_EFFORT = 3.6
# Adaptive thresholds: limit = base risk * (2 * balance / B) ** _OPENING.
_OPENING = 0.6
# limit / base risk, at the cap.
WIDEST_OPENING: float = 2**_OPENING


class FlagState(Struct):
    balance: float
    # Answers that raised the flag. They are all the full model's own.
    kept: int = 0
    # An unbiased estimate of the other images that the full model would have flagged.
    lost: float = 0


class BudgetState(Struct):
    """Persists through restarts and every version of a model, as the bound does."""

    balance: float
    flags: list[FlagState]
    # The lowest p so far, on which the interval rests.
    min_audit_rate: float
    # The exits whose thresholds it last set, and whether they were certified.
    exits: str = ""
    is_certified: bool = False
    answers: int = 0
    bypassed: int = 0
    audits: int = 0
    pending: int = 0
    # The changes that audits found, and so prevented; and an unbiased estimate of the others.
    found: float = 0
    changed: float = 0
    # Whether the exits have been fully open; and whether audits have emptied a balance since.
    has_opened: bool = False
    alarm: bool = False

    def take_lower_balances(self, other: "BudgetState") -> None:
        self.balance = min(self.balance, other.balance)
        for flag, theirs in zip(self.flags, other.flags, strict=True):
            flag.balance = min(flag.balance, theirs.balance)

    def limit_balances(self, limit: float) -> None:
        self.balance = min(self.balance, limit)
        for flag in self.flags:
            flag.balance = min(flag.balance, limit)


@dataclass(frozen=True, slots=True)
class Terms:
    """The rule's constants, which all follow from the minimum audit rate."""

    audit_rate: float
    cap: float
    stake: float

    @classmethod
    def of(cls, goal: Goal, audit_rate: float | None = None) -> Self:
        """An `audit_rate` can only add audits, and so never widens the slack."""
        scaled = _AUDIT_RATE * math.sqrt(max(1, _REFERENCE_BOUND / goal.bound))
        rate = min(1, max(audit_rate or 0, scaled, _FLAG_AUDIT_RATE if goal.min_recall else 0))
        return cls(rate, _CAP_IN_AUDITS / rate, _STAKE * rate)

    @property
    def slack(self) -> float:
        """The 1 is the answer that empties the balance."""
        return self.cap - math.log(1 - CONFIDENCE) / self.stake + 1


def charge(chance: float, stake: float) -> float:
    """The charge for a change that an audit of probability `chance` found. `stake` is lam."""
    return max(0, -math.log1p(math.expm1(-stake) / chance) / stake - 1)


class ErrorBudget:
    def __init__(
        self, goal: Goal, terms: Terms, state: BudgetState, base: Thresholds, lowest: Thresholds
    ) -> None:
        """At half the cap, the thresholds are the `base` ones. They never fall below `lowest`."""
        self.goal, self.terms, self.state = goal, terms, state
        self._base_risks = [1 - threshold for threshold in base[:-1]]
        self._largest_risks = [1 - threshold for threshold in lowest[:-1]]
        self._flag_earns = (1 - goal.min_recall) / goal.min_recall if goal.min_recall else 0

    def take_over(self, exits: str, is_certified: bool) -> None:
        """Limits a balance left by other exits, which would open these further than is proven."""
        state, limit = self.state, self.terms.cap
        if exits != state.exits or (state.is_certified and not is_certified):
            limit = self.terms.cap / 2 * is_certified
            state.has_opened = state.alarm = False
        state.limit_balances(limit)
        state.exits, state.is_certified = exits, is_certified
        state.min_audit_rate = min(state.min_audit_rate, self.terms.audit_rate)
        state.has_opened |= self.level() >= 1

    def level(self) -> float:
        """The lowest balance, scaled: 0 if it is empty, 1 at half the cap and 2 at the cap."""
        least = self.state.balance
        for flag in self.state.flags:
            least = min(least, flag.balance)
        return 2 * least / self.terms.cap if least > 0 else 0

    def thresholds(self) -> Thresholds:
        """Fusion is off, as it could only change answers."""
        level = self.level()
        early = range(len(self._base_risks))
        return (*[round(1 - self._largest_risk(index, level), 7) for index in early], 0.0)

    def audit_chance(self, exit_index: int, gate: float) -> float:
        """pi, for an answer that is about to be given. It rises to 1 at the threshold."""
        level, least = self.level(), self.terms.audit_rate
        if exit_index == len(self._base_risks):
            # Only its pixels may differ from the full model's, by a GPU's decoder.
            return least if level else 1
        risk, limit = max(0, 1 - gate), self._largest_risk(exit_index, level)
        if risk >= limit:
            return 1
        return min(1, max(least, math.sqrt(_EFFORT * least * risk / (1 - risk / limit))))

    def earn(self, raised_flags: Sequence[int] = ()) -> None:
        """Called for every answer, from whichever exit."""
        state, cap = self.state, self.terms.cap
        state.answers += 1
        state.balance = min(cap, state.balance + self.goal.bound)
        for number in raised_flags:
            flag = state.flags[number]
            flag.kept += 1
            flag.balance = min(cap, flag.balance + self._flag_earns)
        if (state.alarm or not state.has_opened) and self.level() >= 1:
            state.has_opened, state.alarm = True, False

    def settle(self, chance: float, loss: float, lost_flags: Sequence[int] = ()) -> None:
        """Records the result of an audit that had probability `chance`."""
        state, cost, unseen = self.state, charge(chance, self.terms.stake), 1 / chance - 1
        state.found += loss
        state.changed += loss * unseen
        state.balance -= loss * cost
        for number in lost_flags:
            state.flags[number].lost += unseen
            state.flags[number].balance -= cost
        state.alarm |= state.has_opened and not self.level()

    def _largest_risk(self, exit_index: int, level: float) -> float:
        opened: float = self._base_risks[exit_index] * level**_OPENING
        return min(opened, self._largest_risks[exit_index])


def new_state(terms: Terms, flags: int, is_certified: bool) -> BudgetState:
    start = terms.cap / 2 * is_certified
    return BudgetState(start, [FlagState(start) for _ in range(flags)], terms.audit_rate)
