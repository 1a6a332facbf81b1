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

from dfbnet.engines.audit.account import Account, FlagAccount
from dfbnet.engines.audit.sampling_bounds import interval, linear_slack
from dfbnet.engines.runtime.thresholds import Thresholds, with_odds_scaled

# A floor on the probability of an audit. It caps one audit's weight, and the slack is in
# proportion to that.
_MIN_AUDIT_RATE = 0.02
# A tighter bound than this earns credit more slowly, and so needs lighter audits. Raising the floor
# in full proportion would open the exits as soon, but spend most of the savings on audits.
_USUAL_BOUND, _TIGHTENING = 0.02, 0.5
# The share of the bound that is paid into the credit. The rest is a margin for sampling error,
# without which the slack would grow with the number of answers.
_TARGET_SHARE = 0.93
# The credit at which the thresholds are the starting ones, in the heaviest audits. With a few, one
# that is unlucky does not close the exits.
_SET_POINT_AUDITS = 3.2
# An audit that is on its way counts against the credit, as if it had found a change. This many set
# points more may be on their way, so that a deep batch has time to fill.
_OVERDRAFT = 1.6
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
        account: Account | None = None,
    ) -> None:
        """`costs` has the time up to each exit's answer, with the main stream alone as 1.

        `certified` must be proved for this bound. With no `account` to go on with, it opens one.
        """
        usual_rate = min(1, _MIN_AUDIT_RATE * max(1, _USUAL_BOUND / bound) ** _TIGHTENING)
        self._min_audit_rate = max(
            min_audit_rate or usual_rate, _FLAG_MIN_AUDIT_RATE if flags else 0
        )
        self._set_point = _SET_POINT_AUDITS / usual_rate
        self._overdraft = _OVERDRAFT * self._set_point
        self._is_certified = bool(certified)
        self.bound, self.min_recall = bound, min_recall
        self.account = account or Account(
            credit=self._set_point * self._is_certified,
            flags=[FlagAccount(_FLAG_SET_POINT * self._is_certified) for _ in range(flags)],
            had_starting_credit=self._is_certified,
            min_audit_rate=self._min_audit_rate,
        )
        self.account.min_audit_rate = rate = min(self.account.min_audit_rate, self._min_audit_rate)
        granted = self.account.had_starting_credit
        # How many changed answers there may be beyond `bound` times the answers. The 1 is the
        # answer that uses up the overdraft.
        self.slack = (granted * self._set_point + self._overdraft) / _TARGET_SHARE + 1
        self.slack += linear_slack(rate, _TARGET_SHARE)
        # How many images each flag may lose beyond what `min_recall` allows.
        self.flag_slack = granted * _FLAG_SET_POINT / _FLAG_TARGET_SHARE
        self.flag_slack += linear_slack(rate, _FLAG_TARGET_SHARE)
        self._time_budget = 0.0
        self._costs = costs
        self._random = random.Random(seed).random
        self._at_set_point = certified or (1 / (1 + _STARTING_ODDS * bound),) * len(costs)
        self._laxest = laxest or (0.0,) * len(costs)

    def thresholds(self) -> Thresholds | None:
        """For the next request. None sends it straight to the main stream."""
        if not self.may_leave_early() or self._time_budget < 0 or len(self._costs) == 1:
            return None
        level = self.level()
        # It is 1 at the set point, and without end at a full bucket, where every image leaves.
        gain = (_BUCKET - 1) * level / max(1e-12, _BUCKET - level)
        return tuple(map(max, with_odds_scaled(self._at_set_point, gain), self._laxest))

    def may_leave_early(self) -> bool:
        """Asked again as each image is about to leave, so no length of queue can outrun it."""
        account = self.account
        return self.level() > 0 and account.pending_weight < account.credit + self._overdraft

    def start_new_exits(self) -> None:
        """Credit that other exits left would open these further than anything has shown safe."""
        account, allowed = self.account, self._is_certified
        account.credit = min(account.credit, allowed * self._set_point)
        for flag in account.flags:
            flag.credit = min(flag.credit, allowed * _FLAG_SET_POINT)

    def note_bypassed(self) -> None:
        self.account.bypassed += 1
        self._account_for(1)

    def note_flags(self, raised: Sequence[int]) -> None:
        """Of any answer, bypassed or not."""
        earned = _FLAG_TARGET_SHARE * (1 - self.min_recall) / self.min_recall
        for number in raised:
            flag = self.account.flags[number]
            flag.kept += 1
            flag.credit = min(_BUCKET * _FLAG_SET_POINT, flag.credit + earned)

    def note_answer(self, exit_index: int, confidence: float, flag_chance: float = 0) -> float:
        """Returns the weight of the audit to make of it, or 0 for none."""
        if exit_index < len(self._costs) - 1:
            # Importance sampling. For a given number of audits, the estimate varies least if each
            # is made in proportion to the root of the probability that its answer changed.
            for_a_change = _MAX_AUDIT_RATE * math.sqrt(max(0, 1 - confidence))
            for_a_flag = min(1, _FLAG_AUDIT_RATE * math.sqrt(flag_chance))
            rate = max(self._min_audit_rate, for_a_change, for_a_flag)
            if self._random() < rate:
                self.account.audits += 1
                self.account.pending += 1
                self.account.pending_weight += 1 / rate
                self._account_for(self._costs[-1])
                return 1 / rate
        self._account_for(self._costs[exit_index])
        return 0

    def note_audit(self, weight: float, loss: float, lost_flags: Sequence[int] = ()) -> None:
        account = self.account
        account.pending -= 1
        account.pending_weight = account.pending_weight - weight if account.pending else 0
        account.changed += weight * loss
        account.credit -= weight * loss
        for number in lost_flags:
            account.flags[number].lost += weight
            account.flags[number].credit -= weight

    def changed_interval(self) -> tuple[float, float]:
        """For the share of all answers so far. An unfinished audit may go either way."""
        account = self.account
        if not account.answers:
            return 0, 1
        most = account.changed + account.pending_weight
        low, high = interval(account.changed, most, account.min_audit_rate)
        return min(1, low / account.answers), min(1, high / account.answers)

    def level(self) -> float:
        """The emptiest credit, in set points."""
        of_flags = (flag.credit / _FLAG_SET_POINT for flag in self.account.flags)
        return min([self.account.credit / self._set_point, *of_flags])

    def _account_for(self, cost: float) -> None:
        account = self.account
        account.answers += 1
        account.credit = min(_BUCKET * self._set_point, account.credit + _TARGET_SHARE * self.bound)
        self._time_budget = min(_MAX_TIME_BUDGET, self._time_budget + 1 + _EXPLORATION - cost)
