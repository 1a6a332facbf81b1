"""A running estimate of disagreement, and an alarm that may be checked after every answer."""

from collections import OrderedDict

import numpy as np

FALSE_ALARM_RATE = 0.01
# The alternatives that the alarm bets on, as multiples of the bound's odds.
_ODDS_RATIOS = np.array([1.25, 1.5, 2, 4, 8, 32])
# How many images are remembered, to know a repeat.
_MEMORY = 50_000


class DriftMonitor:
    """While the true rate is within the bound, the chance of ever alarming is `FALSE_ALARM_RATE`.

    The evidence is a mixture of likelihood ratios, over how far the rate rose and over when, so
    a long clean past does not hide a recent change. Under the bound it is a non-negative
    supermartingale that starts at 1, and Ville's inequality limits how high it ever gets.

    That takes independent images, so the alarm counts a repeated one once. The rate counts all.
    """

    def __init__(self, bound: float | None) -> None:
        # A slow import: only a server that audits should pay for it, and then at its start.
        from scipy.stats import binomtest

        self._binomial_test = binomtest
        self.bound = bound
        self.samples = 0
        self.disagreements = 0
        self.alarm = False
        self._evidence = np.zeros(len(_ODDS_RATIOS))
        self._different = 0
        self._recent = OrderedDict[int, None]()

    @property
    def rate(self) -> float | None:
        return self.disagreements / self.samples if self.samples else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%."""
        if not self.samples:
            return (0.0, 1.0)
        low, high = self._binomial_test(self.disagreements, self.samples).proportion_ci(
            method="wilson"
        )
        return float(low), float(high)

    def observe(self, disagrees: bool, image: int) -> bool:
        """Returns True once: when the alarm is raised."""
        self.samples += 1
        self.disagreements += disagrees
        if self.bound is None or self.alarm or image in self._recent:
            return False
        self._different += 1
        self._recent[image] = None
        if len(self._recent) > _MEMORY:
            self._recent.popitem(last=False)
        # The weight of "the rate rose just now". Over all time these add up to 1.
        self._evidence += 1 / (self._different * (self._different + 1))
        self._evidence *= _ODDS_RATIOS**disagrees / (1 + self.bound * (_ODDS_RATIOS - 1))
        self.alarm = bool(self._evidence.mean() >= 1 / FALSE_ALARM_RATE)
        return self.alarm
