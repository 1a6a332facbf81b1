"""The decision rule.

An image leaves at the first exit whose gate is strictly above that exit's threshold. If it
passes none, its answer is the mean of all the exits' scores: fusion.
So a threshold of 0 always exits, 1 never does, and 0 at the last exit turns fusion off.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.runtime.task import Confidences, Scores


def passes(confidences: Confidences | float, threshold: float) -> NDArray[np.bool_] | bool:
    # The second test is for a GPU's fast division, which can round a probability to just above 1.
    return (confidences > threshold) & (threshold < 1)


def fuse(scores_by_exit: Sequence[Scores] | Scores) -> Scores:
    total: Scores = reduce(np.add, scores_by_exit)
    return total / np.float32(len(scores_by_exit))


def leaves(
    scores_so_far: Sequence[Scores], gate: float, thresholds: Sequence[float]
) -> tuple[Scores, bool] | None:
    """For one image, after an exit: its scores and whether they are fused, or None to go on."""
    if passes(gate, thresholds[len(scores_so_far) - 1]):
        return scores_so_far[-1], False
    if len(scores_so_far) == len(thresholds):
        return fuse(scores_so_far), True
    return None


def outcomes(confidences: Confidences, thresholds: Sequence[float]) -> NDArray[np.intp]:
    """`leaves` for stored (exits, images) confidences: each exit from 0, or `exits` for fusion."""
    exits, images = confidences.shape
    taken = np.full(images, exits, np.intp)
    for index in reversed(range(exits)):
        taken[passes(confidences[index], thresholds[index])] = index
    return taken
