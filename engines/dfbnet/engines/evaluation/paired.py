"""Comparing two sets of answers on the same images."""

import numpy as np

from dfbnet.engines.runtime.task import Classes, Floats


def accuracy_losses(answers: Classes, baseline: Classes, truth: Classes) -> Floats:
    """Per image: 1 where only the baseline is right, -1 where only it is wrong, else 0."""
    losses: Floats = np.subtract(baseline == truth, answers == truth, dtype=np.float64)
    return losses


def mean_and_standard_error(losses: Floats) -> tuple[float, float]:
    return float(losses.mean()), float(losses.std() / np.sqrt(max(1, len(losses) - 1)))
