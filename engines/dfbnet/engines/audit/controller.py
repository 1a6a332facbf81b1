"""Steers the thresholds so that changed answers stay within a bound, whatever the traffic does.

It is a feedback controller around two token buckets:

- The *credit* is an error budget, in changed answers. Every answer adds a little under the bound.
  An audit that finds a change takes out one over its probability of having been made, which is
  the unbiased (Horvitz-Thompson) estimate. The thresholds fall as the credit grows.
- The *time budget* is in runs of the main stream. Every answer adds one, and takes out its cost.

While either is empty, images go straight to the main stream, which refills both. It touches no
tensor and no clock, so a benchmark can replay stored scores through it.
"""

import math
import random
from collections.abc import Sequence

from dfbnet.engines.audit.sampling_bounds import interval, linear_slack
from dfbnet.engines.runtime.thresholds import Thresholds

# A floor on the probability of an audit. It caps one audit's weight, and the slack is in
# proportion to that.
MIN_AUDIT_RATE = 0.02
# The share of the bound that is paid into the credit. The rest is a margin for sampling error,
# without which the slack would grow with the number of answers.
_TARGET_SHARE = 0.93
# The credit at which the thresholds are the starting ones. It is about three of the heaviest
# audits, so that one unlucky audit does not close the exits.
_SET_POINT = 160
# The bucket's size. It keeps a long easy stretch from paying for a long hard one.
_MAX_CREDIT = 4 * _SET_POINT
# With no certificate, the odds of error at the starting threshold, over the bound. They may be
# well above it, as most early answers are far surer than the threshold.
_STARTING_ODDS = 12
# The probability of an audit at a confidence of 0.
_MAX_AUDIT_RATE = 0.2
# What every answer may cost beyond the main stream, to explore whether the exits pay again.
_EXPLORATION = 0.02
# That bucket's size: about how much time is lost before exits that stopped paying are bypassed.
_MAX_TIME_BUDGET = 100


class Controller:
    def __init__(
        self,
        bound: float,
        costs: Sequence[float],
        certified: Thresholds | None,
        min_audit_rate: float = MIN_AUDIT_RATE,
        seed: int | None = None,
    ) -> None:
        """`costs` has the time up to each exit's answer, with the main stream alone as 1."""
        self.bound = bound
        self.credit = float(_SET_POINT if certified else 0)
        # How many changed answers there may be beyond `bound` times the answers.
        self.slack = self.credit / _TARGET_SHARE + linear_slack(min_audit_rate, _TARGET_SHARE)
        self.answers = self.bypassed = self.audits = self.pending = 0
        # An unbiased estimate of how many answers changed.
        self.changed = 0.0
        self._pending_weight = 0.0
        self._time_budget = 0.0
        self._costs = costs
        self._min_audit_rate = min_audit_rate
        self._random = random.Random(seed).random
        # For each early exit, (1 - t) / t of its threshold t at the set point.
        self._error_odds = [_STARTING_ODDS * bound] * (len(costs) - 1)
        if certified:
            self._error_odds = [(1 - item) / max(item, 0.01) for item in certified[:-1]]

    def thresholds(self) -> Thresholds | None:
        """For the next request. None sends it straight to the main stream."""
        if self.credit <= 0 or self._time_budget < 0:
            return None
        # It scales all the odds alike: 1 at the set point, and without end at a full bucket,
        # where every image leaves.
        gain = (_MAX_CREDIT / _SET_POINT - 1) * self.credit / max(1e-9, _MAX_CREDIT - self.credit)
        # Fusion is off, as it could only change answers.
        return (*[round(1 / (1 + gain * odds), 7) for odds in self._error_odds], 0.0)

    def note_bypassed(self) -> None:
        self.bypassed += 1
        self._account_for(1)

    def note_answer(self, exit_index: int, confidence: float) -> float:
        """Returns the weight of the audit to make of it, or 0 for none."""
        if exit_index < len(self._costs) - 1:
            # Importance sampling. For a given number of audits, the estimate varies least if each
            # is made in proportion to the root of the probability that its answer changed.
            rate = max(self._min_audit_rate, _MAX_AUDIT_RATE * math.sqrt(max(0, 1 - confidence)))
            if self._random() < rate:
                self.audits += 1
                self.pending += 1
                self._pending_weight += 1 / rate
                self._account_for(self._costs[-1])
                return 1 / rate
        self._account_for(self._costs[exit_index])
        return 0

    def note_audit(self, weight: float, differs: bool) -> None:
        self.pending -= 1
        self._pending_weight = self._pending_weight - weight if self.pending else 0
        if differs:
            self.changed += weight
            self.credit -= weight

    def changed_interval(self) -> tuple[float, float]:
        """For the share of all answers so far. An unfinished audit may go either way."""
        if not self.answers:
            return 0, 1
        most = self.changed + self._pending_weight
        low, high = interval(self.changed, most, self._min_audit_rate)
        return min(1, low / self.answers), min(1, high / self.answers)

    def _account_for(self, cost: float) -> None:
        self.answers += 1
        self.credit = min(_MAX_CREDIT, self.credit + _TARGET_SHARE * self.bound)
        self._time_budget = min(_MAX_TIME_BUDGET, self._time_budget + 1 + _EXPLORATION - cost)
