"""Comparing two sets of answers on the same images."""

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.evaluation.exit_answers import Classes


def accuracy_losses(answers: Classes, baseline: Classes, truth: Classes) -> NDArray[np.int8]:
    """Per image: 1 where only the baseline is right, -1 where only it is wrong, else 0."""
    losses: NDArray[np.int8] = np.subtract(baseline == truth, answers == truth, dtype=np.int8)
    return losses


def mean_and_standard_error(losses: NDArray[np.int8]) -> tuple[float, float]:
    return float(losses.mean()), float(losses.std() / np.sqrt(max(1, len(losses) - 1)))
