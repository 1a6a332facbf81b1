"""Keeps a rare class from paying for the whole bound.

A class with 2% of the traffic can lose every answer within a bound of 2%. The guard proves nothing
of it. It only passes over thresholds at which the sample shows a class to collapse.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtrc

from dfbnet.engines.evaluation.class_losses import COLLAPSE, ClassLosses
from dfbnet.engines.runtime.thresholds import Thresholds, with_odds_scaled

_FEWEST_ANSWERS = 20
_SIGNIFICANCE = 0.05
# How far steering may scale the odds of a change, in steps of a tenth.
_GAINS = np.geomspace(1.1, 1e6, 145)


class ClassGuard(ClassLosses):
    def collapsing(self, thresholds: Sequence[float]) -> list[int]:
        """The classes that a binomial test shows to lose over `COLLAPSE` of their answers."""
        if self._record.risk == "tag_mismatch":
            # Whoever asks for this has so many tags that some are always lost.
            return []
        p_values = bdtrc(self.lost(thresholds) - 1, self.answers, COLLAPSE)
        is_shown = (self.answers >= _FEWEST_ANSWERS) & (p_values <= _SIGNIFICANCE)
        return list(np.flatnonzero(is_shown).tolist())

    def laxest(self, certified: Thresholds) -> Thresholds | None:
        """How far steering may open the exits from there. None if no class ever collapses."""
        allowed = (*certified[:-1], 0.0)
        for gain in _GAINS.tolist():
            if self.collapsing(laxer := with_odds_scaled(certified, gain)):
                return allowed
            allowed = laxer
        return None
