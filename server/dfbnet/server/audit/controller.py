"""Steers the thresholds so that changed answers stay within a bound, whatever the traffic does.

It keeps two accounts. The *credit* is in changed answers: every answer adds a little under the
bound, and an audit that finds a change takes one over its chance of having been made. The
thresholds open as the credit grows, and close at zero. The *allowance* is in runs of the main
stream: early exits add to it, and branches and audits take from it. While either account is
empty, images go straight to the main stream, which refills both.

It touches no tensor and no clock, so a benchmark can replay stored scores through it.
"""

import math
import random
from collections.abc import Sequence

from dfbnet.engines.runtime.thresholds import Thresholds
from dfbnet.server.audit.sampling_bounds import interval, linear_slack

# The least chance with which an early answer is audited.
LEAST_CHANCE = 0.02
# The rest of the bound absorbs the luck of the audits.
_SPENDABLE = 0.93
# The credit at which the thresholds are the certified ones, and the most that can be put by.
_USUAL_CREDIT, _MOST_CREDIT = 160, 640
# Without a certificate, the odds against an answer that is just let out, over the bound.
_USUAL_DOUBT = 12
# An answer with no confidence would be audited this often.
_AUDIT_EFFORT = 0.2
# What every answer may cost beyond the main stream, to find out whether exits pay again.
_PROBING = 0.02
_MOST_ALLOWANCE = 100


class Controller:
    def __init__(
        self,
        bound: float,
        costs: Sequence[float],
        certified: Thresholds | None,
        least_chance: float = LEAST_CHANCE,
        seed: int | None = None,
    ) -> None:
        """`costs` has the time up to each exit's answer, with the main stream alone as 1."""
        self.bound = bound
        self.credit = float(_USUAL_CREDIT if certified else 0)
        # How many changed answers there may be beyond `bound` times the answers.
        self.slack = self.credit / _SPENDABLE + linear_slack(least_chance, _SPENDABLE)
        self.answers = self.bypassed = self.audits = self.pending = 0
        # An unbiased estimate of how many answers changed.
        self.changed = 0.0
        self._pending_weight = 0.0
        self._allowance = 0.0
        self._costs = costs
        self._least_chance = least_chance
        self._random = random.Random(seed).random
        self._doubts = [_USUAL_DOUBT * bound] * (len(costs) - 1)
        if certified:
            self._doubts = [(1 - item) / max(item, 0.01) for item in certified[:-1]]

    def thresholds(self) -> Thresholds | None:
        """For the next request. None sends it straight to the main stream."""
        if self.credit <= 0 or self._allowance < 0:
            return None
        # 1 at the usual credit, and without end at the most, where every image leaves.
        opening = (_MOST_CREDIT / _USUAL_CREDIT - 1) * self.credit
        opening /= max(1e-9, _MOST_CREDIT - self.credit)
        # Fusion is off, as it could only change answers.
        return (*[round(1 / (1 + opening * doubt), 7) for doubt in self._doubts], 0.0)

    def note_bypassed(self) -> None:
        self.bypassed += 1
        self._note(1)

    def note_answer(self, exit_index: int, confidence: float) -> float:
        """Returns the weight of the audit to make of it, or 0 for none."""
        if exit_index < len(self._costs) - 1:
            # This is the cheapest way to a given variance, if a confidence is about right.
            doubt = max(0, 1 - confidence)
            chance = max(self._least_chance, _AUDIT_EFFORT * math.sqrt(doubt))
            if self._random() < chance:
                self.audits += 1
                self.pending += 1
                self._pending_weight += 1 / chance
                self._note(self._costs[-1])
                return 1 / chance
        self._note(self._costs[exit_index])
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
        low, high = interval(self.changed, self.changed + self._pending_weight, self._least_chance)
        return min(1, low / self.answers), min(1, high / self.answers)

    def _note(self, cost: float) -> None:
        self.answers += 1
        self.credit = min(_MOST_CREDIT, self.credit + _SPENDABLE * self.bound)
        self._allowance = min(_MOST_ALLOWANCE, self._allowance + 1 + _PROBING - cost)
