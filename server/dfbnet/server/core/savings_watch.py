"""Notices when a version's savings fall, and when a new one saves less than the one before."""

from collections import deque
from typing import Literal, TypeAlias

from dfbnet.server.core.history import Period

Verdict: TypeAlias = Literal["fell", "worse"]

# Answers. Over this many, chance moves the savings by about a point.
WINDOW = 1000
# The savings have fallen when they have lost this share of their best, and at least this much.
_FALL, _LEAST_FALL = 0.25, 0.1
# A new version is worse if an answer takes this many times as long. Less may be the timing's error.
_WORSE = 1.1


class SavingsWatch:
    """It touches no file and no clock."""

    def __init__(self) -> None:
        self._recent = deque[Period]()
        self._answers = 0
        self._best = 0.0
        # What the version before saved at its end, while the present one is on trial.
        self._to_beat: float | None = None

    def start_trial(self) -> None:
        """For a new version."""
        before = self._saved() if self._answers >= WINDOW / 4 else None
        self.start_again()
        self._to_beat = before

    def start_again(self) -> None:
        """For other traffic, or for a version that is not on trial."""
        self._recent.clear()
        self._answers, self._best, self._to_beat = 0, 0, None

    def observe(self, period: Period) -> Verdict | None:
        if period.saved is None or not period.count:
            return None
        self._recent.append(period)
        self._answers += period.count
        while self._answers - self._recent[0].count >= WINDOW:
            self._answers -= self._recent.popleft().count
        if self._answers < WINDOW:
            return None
        saved, to_beat, self._to_beat = self._saved(), self._to_beat, None
        if to_beat is not None and 1 - saved > _WORSE * (1 - to_beat):
            return "worse"
        self._best = max(self._best, saved)
        has_fallen = self._best - saved > max(_LEAST_FALL, _FALL * self._best)
        return "fell" if has_fallen else None

    def _saved(self) -> float:
        return sum((item.saved or 0) * item.count for item in self._recent) / self._answers
