"""Notices when a version's savings fall, and when a new one saves less than the one before.

Savings also rise and fall with the error budget, which a few unlucky audits can empty. So where
that may be the cause, a verdict waits to see whether the loss lasts.
"""

from collections import deque
from dataclasses import dataclass
from typing import Literal, TypeAlias

Verdict: TypeAlias = Literal["fell", "worse"]

# In answers. Over this many, chance moves the savings by about a percentage point.
WINDOW = 1000
# A loss that lasts this many windows is not bad luck.
_PATIENCE = 5
# The savings have fallen when they have lost this share of their best, and at least this much.
_FALL, _LEAST_FALL = 0.25, 0.1
# A new version is worse if an answer takes this many times as long. Less may be timing noise.
_WORSE = 1.1
# In units of cap / 2: a balance too low to keep the exits open, and what two heavy audits charge.
_NEARLY_CLOSED, _BAD_LUCK = 0.15, 1.5
# A new version with this share of the old one's balance has had a fair trial.
_FAIR = 0.75


@dataclass(frozen=True)
class _Window:
    answers: int
    saved: float
    # The error budget's lowest balance, in units of cap / 2.
    level: float


class SavingsWatch:
    """Touches no file and no clock."""

    def __init__(self) -> None:
        self._recent = deque[_Window]()
        self._best = _Window(0, 0, 0)
        # The previous version's last window, while the current one is on trial.
        self._to_beat: _Window | None = None
        # The answers in the window, and those for which a verdict has waited.
        self._answers = self._waited = 0

    def start_trial(self) -> None:
        """For a new version."""
        before = self._window() if self._answers >= WINDOW / 4 else None
        self.reset()
        self._to_beat = before

    def reset(self) -> None:
        """For other traffic, or for a version that is not on trial."""
        self._recent.clear()
        self._best, self._to_beat = _Window(0, 0, 0), None
        self._answers = self._waited = 0

    def observe(self, answers: int, saved: float, level: float) -> Verdict | None:
        self._recent.append(_Window(answers, saved, level))
        self._answers += answers
        while self._answers - self._recent[0].answers >= WINDOW:
            self._answers -= self._recent.popleft().answers
        if self._answers < WINDOW:
            return None
        verdict, may_be_the_budget = self._judge(self._window())
        self._waited = self._waited + answers if verdict else 0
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
        saved = sum(item.saved * item.answers for item in self._recent)
        return _Window(
            self._answers, saved / self._answers, min(item.level for item in self._recent)
        )
