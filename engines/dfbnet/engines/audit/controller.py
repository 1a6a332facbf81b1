"""Steers the thresholds so that changed answers stay within a bound, whatever the traffic does.

It is a feedback controller around token buckets:

- The *credit* is an error budget, in changed answers. Every answer adds a little under the bound.
  An audit that finds a change takes out one over its probability of having been made, which is
  the unbiased (Horvitz-Thompson) estimate. The thresholds fall as the credit grows.
- Each flag has a credit of its own, in lost flags. Only the images that keep the flag add to it.
  The emptiest of all these sets the thresholds.
- The *time budget* is in runs of the main stream. Every answer adds one, and takes out its cost.

While any is empty, images go straight to the main stream, which refills them. It touches no
tensor and no clock, so a benchmark can replay stored scores through it.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from dfbnet.engines.audit.sampling_bounds import interval, linear_slack
from dfbnet.engines.runtime.thresholds import Thresholds, with_odds_scaled

# A floor on the probability of an audit. It caps one audit's weight, and the slack is in
# proportion to that.
_MIN_AUDIT_RATE = 0.02
# The share of the bound that is paid into the credit. The rest is a margin for sampling error,
# without which the slack would grow with the number of answers.
_TARGET_SHARE = 0.93
# The credit at which the thresholds are the starting ones. It is about three of the heaviest
# audits, so that one unlucky audit does not close the exits.
_SET_POINT = 160
# A bucket's size, in set points. It keeps a long easy stretch from paying for a long hard one.
_BUCKET = 4
# With no certificate, the odds of error at the starting threshold, over the bound. They may be
# well above it, as most early answers are far surer than the threshold.
_STARTING_ODDS = 12
# The probability of an audit at a confidence of 0.
_MAX_AUDIT_RATE = 0.2
# What every answer may cost beyond the main stream, to explore whether the exits pay again.
_EXPLORATION = 0.02
# That bucket's size: about how much time is lost before exits that stopped paying are bypassed.
_MAX_TIME_BUDGET = 100

# The same three for a flag. Together they make its slack about 100 images. The floor cannot be far
# lower: a flag may come to look like nothing, and then only audits at random will find it.
_FLAG_MIN_AUDIT_RATE, _FLAG_TARGET_SHARE, _FLAG_SET_POINT = 0.08, 0.5, 25
# Times the root of a flag's chance: at 1%, two answers in five are audited.
_FLAG_AUDIT_RATE = 4


@dataclass
class FlagAccount:
    credit: float
    # Answers that raised it. They are all the main stream's own.
    kept: int = 0
    # An unbiased estimate of the images that the main stream would have flagged as well.
    lost: float = 0


class Controller:
    def __init__(
        self,
        bound: float,
        costs: Sequence[float],
        certified: Thresholds | None,
        min_audit_rate: float | None = None,
        seed: int | None = None,
        *,
        laxest: Thresholds | None = None,
        flags: int = 0,
        min_recall: float = 1,
    ) -> None:
        """`costs` has the time up to each exit's answer, with the main stream alone as 1."""
        min_audit_rate = max(
            min_audit_rate or _MIN_AUDIT_RATE, _FLAG_MIN_AUDIT_RATE if flags else 0
        )
        self.bound = bound
        self.credit = float(_SET_POINT if certified else 0)
        # How many changed answers there may be beyond `bound` times the answers.
        self.slack = self.credit / _TARGET_SHARE + linear_slack(min_audit_rate, _TARGET_SHARE)
        self.min_recall = min_recall
        flag_credit = _FLAG_SET_POINT if certified else 0
        self.flags = [FlagAccount(flag_credit) for _ in range(flags)]
        # How many images each flag may lose beyond what `min_recall` allows.
        self.flag_slack = flag_credit / _FLAG_TARGET_SHARE + linear_slack(
            min_audit_rate, _FLAG_TARGET_SHARE
        )
        self.answers = self.bypassed = self.audits = self.pending = 0
        # An unbiased estimate of how many answers changed.
        self.changed = 0.0
        self._pending_weight = 0.0
        self._time_budget = 0.0
        self._costs = costs
        self._min_audit_rate = min_audit_rate
        self._random = random.Random(seed).random
        self._at_set_point = certified or (1 / (1 + _STARTING_ODDS * bound),) * len(costs)
        self._laxest = laxest or (0.0,) * len(costs)

    def thresholds(self) -> Thresholds | None:
        """For the next request. None sends it straight to the main stream."""
        level = min([self.credit / _SET_POINT, *(f.credit / _FLAG_SET_POINT for f in self.flags)])
        if level <= 0 or self._time_budget < 0:
            return None
        # It is 1 at the set point, and without end at a full bucket, where every image leaves.
        gain = (_BUCKET - 1) * level / max(1e-12, _BUCKET - level)
        return tuple(map(max, with_odds_scaled(self._at_set_point, gain), self._laxest))

    def note_bypassed(self) -> None:
        self.bypassed += 1
        self._account_for(1)

    def note_flags(self, raised: Sequence[int]) -> None:
        """Of any answer, bypassed or not."""
        earned = _FLAG_TARGET_SHARE * (1 - self.min_recall) / self.min_recall
        for flag in raised:
            account = self.flags[flag]
            account.kept += 1
            account.credit = min(_BUCKET * _FLAG_SET_POINT, account.credit + earned)

    def note_answer(self, exit_index: int, confidence: float, flag_chance: float = 0) -> float:
        """Returns the weight of the audit to make of it, or 0 for none."""
        if exit_index < len(self._costs) - 1:
            # Importance sampling. For a given number of audits, the estimate varies least if each
            # is made in proportion to the root of the probability that its answer changed.
            for_a_change = _MAX_AUDIT_RATE * math.sqrt(max(0, 1 - confidence))
            for_a_flag = min(1, _FLAG_AUDIT_RATE * math.sqrt(flag_chance))
            rate = max(self._min_audit_rate, for_a_change, for_a_flag)
            if self._random() < rate:
                self.audits += 1
                self.pending += 1
                self._pending_weight += 1 / rate
                self._account_for(self._costs[-1])
                return 1 / rate
        self._account_for(self._costs[exit_index])
        return 0

    def note_audit(self, weight: float, loss: float, lost_flags: Sequence[int] = ()) -> None:
        self.pending -= 1
        self._pending_weight = self._pending_weight - weight if self.pending else 0
        self.changed += weight * loss
        self.credit -= weight * loss
        for flag in lost_flags:
            self.flags[flag].lost += weight
            self.flags[flag].credit -= weight

    def changed_interval(self) -> tuple[float, float]:
        """For the share of all answers so far. An unfinished audit may go either way."""
        if not self.answers:
            return 0, 1
        most = self.changed + self._pending_weight
        low, high = interval(self.changed, most, self._min_audit_rate)
        return min(1, low / self.answers), min(1, high / self.answers)

    def _account_for(self, cost: float) -> None:
        self.answers += 1
        self.credit = min(_BUCKET * _SET_POINT, self.credit + _TARGET_SHARE * self.bound)
        self._time_budget = min(_MAX_TIME_BUDGET, self._time_budget + 1 + _EXPLORATION - cost)
