"""p-values for "the risk is above the bound", and for its opposite.

A loss is the mean of one independent group of images, and its weight is the group's size. With no
weights, each image is a group, and the tests are exact at any sample size.
"""

import math
from bisect import bisect_left

import numpy as np
from scipy.special import bdtr, betainc, betaincc, betaincinv

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.runtime.task import Floats

# The largest share of its capital that the betting test stakes on one group.
_MAX_STAKE = 0.9
# "Large" is this quantile of the group size, taken over images.
_LARGE = 0.9


def is_proved(
    risk: Risk, losses: Floats, bound: float, confidence: float, weights: Floats | None = None
) -> bool:
    level = 1 - confidence
    if risk == "disagreement":
        return binomial_p_value(losses, bound, weights) <= level
    return betting_p_value(losses, bound, level, weights) <= level


def is_recall_proved(lost: Floats, min_recall: float, confidence: float, weights: Floats) -> bool:
    """`lost` covers only the images that the full model flags."""
    return binomial_p_value(lost, 1 - min_recall, weights) <= 1 - confidence


def is_refuted(
    risk: Risk, losses: Floats, bound: float, confidence: float, weights: Floats
) -> bool:
    """Whether the risk is shown to be above the bound."""
    level = 1 - confidence
    if risk == "disagreement":
        return bool(losses.any() and betainc(*_lower_beta(losses, weights), bound) <= level)
    return betting_p_value(-losses, -bound, level, weights) <= level


def share_interval(losses: Floats, weights: Floats, confidence: float) -> tuple[float, float]:
    """Two-sided, for losses from 0 to 1. For single images it is Clopper-Pearson."""
    tail = (1 - confidence) / 2
    low = betaincinv(*_lower_beta(losses, weights), tail) if losses.any() else 0
    high = betaincinv(*_upper_beta(losses, weights), 1 - tail) if losses.min() < 1 else 1
    return float(low), float(high)


def binomial_p_value(losses: Floats, bound: float, weights: Floats | None = None) -> float:
    """For losses from 0 to 1."""
    if losses.min(initial=1) == 1:
        return 1
    weights = np.ones(len(losses)) if weights is None else weights
    return float(betaincc(*_upper_beta(losses, weights), bound))


def _upper_beta(losses: Floats, weights: Floats) -> tuple[float, float]:
    """The beta distribution whose quantiles are upper limits of the share.

    Clopper-Pearson counts one more loss than was seen. After Fay and Feuer (1997), that is
    here the loss of a large group: large groups are few, and may all have been lucky.
    """
    lost, ordered = float(weights @ losses), np.sort(weights)
    large = ordered[np.searchsorted(ordered.cumsum(), _LARGE * weights.sum())]
    more = max(large, weights @ weights / weights.sum())
    unit = (_design_effect(losses, weights) * lost + more**2) / (lost + more)
    return (lost + more) / unit, float(weights @ (1 - losses)) / unit


def _lower_beta(losses: Floats, weights: Floats) -> tuple[float, float]:
    unit = _design_effect(losses, weights)
    return float(weights @ losses) / unit, float(weights @ (1 - losses)) / unit + 1


def _design_effect(losses: Floats, weights: Floats) -> float:
    """How many images count as one independent image (Kish; Korn and Graubard, 1998).

    max(sum(w^2) / sum(w), sum(l^2) / sum(l)), for group sizes w and lost images l.
    """
    lost = weights * losses
    return float(max(weights @ weights / weights.sum(), lost @ lost / (lost.sum() or 1)))


def betting_p_value(
    losses: Floats, bound: float, level: float, weights: Floats | None = None
) -> float:
    """For losses from -1 to 1, in random order (after Waudby-Smith and Ramdas).

    Group by group, bet that the loss is below the bound. If it is not, on average, then by Ville's
    inequality the capital ever reaches 1/p with probability at most p. The bets follow the
    variance, which is small because two good classifiers mostly agree.
    """
    shares = np.ones(len(losses)) if weights is None else weights / weights.max(initial=1)
    squares = (shares * losses) ** 2
    # Each bet may depend on earlier groups only.
    variance = (1 + np.cumsum(squares) - squares) / np.arange(1, len(losses) + 1)
    bets = np.sqrt(2 * math.log(1 / level) / (len(losses) * variance))
    bets = np.minimum(bets, _MAX_STAKE / (1 - bound))
    log_capital = np.cumsum(np.log1p(bets * shares * (bound - losses)))
    return math.exp(-log_capital.max(initial=0))


def provable_share(tested: int, bound: float, confidence: float) -> float:
    """The largest share of changed answers with which this many images still prove the bound."""
    passing = np.count_nonzero(bdtr(np.arange(tested), tested, bound) <= 1 - confidence)
    return max(0, int(passing) - 1) / tested


def fewest_tested(risk: Risk, bound: float, confidence: float) -> int:
    """How many groups the proof needs even if no answer changes."""
    exact = math.ceil(math.log1p(-confidence) / math.log1p(-bound))
    if risk == "disagreement":
        return exact
    # The betting test never stakes everything, so it needs somewhat more. Beyond this size,
    # replaying the bets is slow, and they are all at `_MAX_STAKE` anyway.
    if exact > 10**5:
        return math.ceil(exact / _MAX_STAKE * 1.001)
    return bisect_left(
        range(4 * exact + 100),
        True,
        lo=1,
        key=lambda count: is_proved(risk, np.zeros(count), bound, confidence),
    )


def fewest_flagged(min_recall: float, confidence: float) -> int:
    """How many groups with a flag the proof needs even if none is lost."""
    return fewest_tested("disagreement", 1 - min_recall, confidence)
