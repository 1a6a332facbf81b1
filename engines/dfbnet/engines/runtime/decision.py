"""The decision rule.

An image leaves at the first exit whose gate is strictly above that exit's threshold. If it
passes none, its answer is the mean of all the exits' scores: fusion.
So a threshold of 0 always exits, 1 never does, and 0 at the last exit turns fusion off.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.runtime.task import Confidences, Scores, Task


def passes(confidences: Any, threshold: Any) -> Any:
    """Whether images leave at an exit. Each argument is one number, or an array of them."""
    # The second test is for a GPU's fast division, which can round a probability to just above 1.
    return (confidences > threshold) & (threshold < 1)


def fuse(scores_by_exit: Sequence[Scores] | Scores) -> Scores:
    """Where a branch's scores are not finite, the last exit's stand alone."""
    mean = reduce(np.add, scores_by_exit) / np.float32(len(scores_by_exit))
    return np.where(mean < np.inf, mean, scores_by_exit[-1])


def answers_by_outcome(task: Task, scores_by_exit: Sequence[Scores] | Scores) -> list[Scores]:
    """The answer of each exit, and last that of fusion."""
    answers = [*map(task.early_answer, scores_by_exit[:-1]), scores_by_exit[-1]]
    return [*answers, fuse(answers)]


def outcomes(confidences: Confidences, thresholds: Sequence[float]) -> NDArray[np.intp]:
    """For stored (exits, images) confidences: each image's exit from 0, or `exits` for fusion."""
    exits, images = confidences.shape
    taken = np.full(images, exits, np.intp)
    for index in reversed(range(exits)):
        taken[passes(confidences[index], thresholds[index])] = index
    return taken
