"""Notices when a version's savings fall, and when a new one saves less than the one before.

Savings also rise and fall with the error budget, which a few unlucky audits can empty. So where
that may be the cause, a verdict waits to see whether the loss lasts.
"""

from collections import deque
from dataclasses import dataclass
from typing import Literal, TypeAlias

from dfbnet.server.core.history import Period

Verdict: TypeAlias = Literal["fell", "worse"]

# Answers. Over this many, chance moves the savings by about a point.
WINDOW = 1000
# A loss that lasts this many windows is no bad luck.
_PATIENCE = 5
# The savings have fallen when they have lost this share of their best, and at least this much.
_FALL, _LEAST_FALL = 0.25, 0.1
# A new version is worse if an answer takes this many times as long. Less may be the timing's error.
_WORSE = 1.1
# In halves of the cap: too little to keep the exits open, and what two heavy audits take.
_NEARLY_CLOSED, _BAD_LUCK = 0.15, 1.5
# A new version with this share of the old one's balance has had a fair trial.
_FAIR = 0.75


@dataclass(frozen=True)
class _Window:
    saved: float
    # The lowest that the balance was, in halves of the cap.
    level: float


class SavingsWatch:
    """It touches no file and no clock."""

    def __init__(self) -> None:
        self._recent = deque[tuple[Period, float]]()
        self._best = _Window(0, 0)
        # The version before, at its end, while the present one is on trial.
        self._to_beat: _Window | None = None
        # The answers in the window, and those for which a verdict has waited.
        self._answers = self._waited = 0

    def start_trial(self) -> None:
        """For a new version."""
        before = self._window() if self._answers >= WINDOW / 4 else None
        self.start_again()
        self._to_beat = before

    def start_again(self) -> None:
        """For other traffic, or for a version that is not on trial."""
        self._recent.clear()
        self._best, self._to_beat = _Window(0, 0), None
        self._answers = self._waited = 0

    def observe(self, period: Period, level: float) -> Verdict | None:
        if period.saved is None or not period.count:
            return None
        self._recent.append((period, level))
        self._answers += period.count
        while self._answers - self._recent[0][0].count >= WINDOW:
            self._answers -= self._recent.popleft()[0].count
        if self._answers < WINDOW:
            return None
        verdict, may_be_the_budget = self._judge(self._window())
        self._waited = self._waited + period.count if verdict else 0
        if may_be_the_budget and self._waited < _PATIENCE * WINDOW:
            return None
        self._to_beat = None
        return verdict

    def _judge(self, now: _Window) -> tuple[Verdict | None, bool]:
        if (before := self._to_beat) and 1 - now.saved > _WORSE * (1 - before.saved):
            return "worse", now.level < max(_NEARLY_CLOSED, _FAIR * before.level)
        best = self._best = max(now, self._best, key=lambda window: window.saved)
        if best.saved - now.saved > max(_LEAST_FALL, _FALL * best.saved):
            return "fell", now.level < _NEARLY_CLOSED and best.level - now.level < _BAD_LUCK
        return None, False

    def _window(self) -> _Window:
        saved = sum((period.saved or 0) * period.count for period, _ in self._recent)
        return _Window(saved / self._answers, min(level for _, level in self._recent))
