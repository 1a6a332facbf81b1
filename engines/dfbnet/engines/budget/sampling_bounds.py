"""How far the true number of changed answers can be from what the audits suggest.

An answer is audited with probability pi >= p, and a change that is found counts as 1 / pi.
With D the true number and E that estimate, exp(s E - g(s) D) is a supermartingale for
every s, where g(s) = log(1 - p + p exp(s / p)). By Ville's inequality it stays under 1 / risk for
ever, except with that risk. Only the audits' draws are random here, so traffic may be anything.
A loss that is a fraction keeps all this true, since the logarithm is convex in it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.budget.rule import CONFIDENCE

# As multiples of p. Each suits another number of changes, from a few to many millions.
_STAKES = np.geomspace(0.002, 2, 7)


def interval(least: float, most: float, chance: float) -> tuple[float, float]:
    """An anytime-valid interval for D, where E is between `least` and `most`."""
    stakes, evidence = chance * _STAKES, math.log(2 * len(_STAKES) / (1 - CONFIDENCE))
    low = (stakes * least - evidence) / _growth(stakes, chance)
    high = (stakes * most + evidence) / -_growth(-stakes, chance)
    return max(0, float(low.max())), float(high.min())


def _growth(stakes: NDArray[np.float64], chance: float) -> NDArray[np.float64]:
    return np.log1p(chance * np.expm1(stakes / chance))
