"""p-values for "the risk is above the bound". Both are exact at any sample size."""

import math
from bisect import bisect_left

import numpy as np
from scipy.special import bdtr

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.runtime.task import Floats, Mask

# The most of its capital that the bettor stakes on one image.
_MAX_STAKE = 0.9


def is_proved(risk: Risk, losses: Floats, bound: float, confidence: float) -> bool:
    level = 1 - confidence
    if risk == "disagreement":
        return binomial_p_value(losses, bound) <= level
    return betting_p_value(losses, bound, level) <= level


def is_recall_proved(lost: Mask, min_recall: float, confidence: float) -> bool:
    """`lost` has an entry for each image that the main stream flags."""
    return binomial_p_value(lost, 1 - min_recall) <= 1 - confidence


def binomial_p_value(losses: Floats | Mask, bound: float) -> float:
    """For losses of 0 or 1."""
    return float(bdtr(np.count_nonzero(losses), len(losses), bound))


def betting_p_value(losses: Floats, bound: float, level: float) -> float:
    """For losses from -1 to 1, in random order (after Waudby-Smith and Ramdas).

    Image by image, bet that the loss is below the bound. If it is not, on average, then by Ville's
    inequality the capital ever reaches 1/p with probability at most p. The bets follow the
    variance, which is small because two good classifiers mostly agree.
    """
    # Each bet may depend on earlier images only.
    earlier = np.cumsum(losses**2) - losses**2
    variance = (1 + earlier) / np.arange(1, len(losses) + 1)
    bets = np.sqrt(2 * math.log(1 / level) / (len(losses) * variance))
    bets = np.minimum(bets, _MAX_STAKE / (1 - bound))
    log_capital = np.cumsum(np.log1p(bets * (bound - losses)))
    return math.exp(-log_capital.max(initial=0))


def provable_share(tested: int, bound: float, confidence: float) -> float:
    """The largest share of changed answers with which this many images still prove the bound."""
    passing = np.count_nonzero(bdtr(np.arange(tested), tested, bound) <= 1 - confidence)
    return max(0, int(passing) - 1) / tested


def fewest_tested(risk: Risk, bound: float, confidence: float) -> int:
    """How many images the proof needs even if no answer changes."""
    exact = math.ceil(math.log1p(-confidence) / math.log1p(-bound))
    if risk == "disagreement":
        return exact
    # The bettor holds a little back, and so needs somewhat more. Past this size, replaying its
    # bets would take long, and they are all at the limit anyway.
    if exact > 10**5:
        return math.ceil(exact / _MAX_STAKE * 1.001)
    return bisect_left(
        range(4 * exact + 100),
        True,
        lo=1,
        key=lambda count: is_proved(risk, np.zeros(count), bound, confidence),
    )


def fewest_flagged(min_recall: float, confidence: float) -> int:
    """How many flagged images the proof needs even if none is lost."""
    return fewest_tested("disagreement", 1 - min_recall, confidence)
