"""Logistic regression on a handful of features."""

import numpy as np
from scipy.special import expit

from dfbnet.engines.runtime.task import Floats, Mask


def fit_logistic(
    features: Floats, outcomes: Floats | Mask, penalties: Floats, offsets: Floats | float = 0
) -> Floats:
    """The weights, each under its own ridge penalty, by Newton's method."""

    def loss(weights: Floats) -> float:
        log_odds = offsets + features @ weights
        misfit = np.logaddexp(0, log_odds).sum() - outcomes @ log_odds
        return float(misfit + penalties @ weights**2 / 2)

    weights = np.zeros(features.shape[1])
    for _ in range(12):
        chance = expit(offsets + features @ weights)
        curvature = (features.T * chance * (1 - chance)) @ features + np.diag(penalties)
        step = np.linalg.solve(curvature, features.T @ (outcomes - chance) - penalties * weights)
        # Where the offsets are sure and wrong, there is no curvature, and a whole step overshoots.
        before = loss(weights)
        while loss(weights + step) > before + 1e-6:
            step /= 2
        weights += step
    return weights
