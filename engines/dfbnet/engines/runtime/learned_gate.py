"""A gate for one label that reads more than the top probability, and the exit before its own.

It is a logistic regression on a few numbers, which `optimize` fits for each early exit. Two
networks seldom make the same mistake, so a later exit is far surer where the earlier one agrees.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

_SMALLEST_SCORE = np.float32(1e-30)
_LOWEST_LOGIT = np.log(_SMALLEST_SCORE)
# So that a gate is neither 0 nor 1.
_SUREST = 30


def own_evidence(scores: NDArray[np.float32], sharpness: float = 1) -> Floats:
    """A constant, and four measures in logits, along the last axis in place of the classes.

    They are measured on softmax(sharpness * logits).
    """
    rising = np.partition(np.maximum(scores, _SMALLEST_SCORE), -2, axis=-1)
    logits = np.log(rising)
    if sharpness != 1:
        logits = np.maximum(sharpness * (logits - logits[..., -1][..., None]), _LOWEST_LOGIT)
        rising = np.exp(logits)
    top, centred = logits[..., -1], logits - logits.mean(axis=-1, keepdims=True)
    # Not by 1 - top, which rounds to nothing for a sure exit.
    odds = top - np.log(rising[..., :-1].sum(axis=-1))
    margin, lead = top - logits[..., -2], centred[..., -1]
    spread = np.sqrt((centred * centred).mean(axis=-1))
    return np.stack([np.ones_like(top), odds, margin, lead, spread], axis=-1, dtype=np.float64)


def with_earlier(own: Floats, same_top: NDArray[np.bool_] | bool, gates: Floats | float) -> Floats:
    """Adds whether the exit before had the same top class and, if so, its gate as log-odds."""
    same = np.ones_like(own[..., 0]) * same_top
    odds = np.log(np.maximum(gates, 1e-15) / np.maximum(1 - gates, 1e-15))
    return np.concatenate([own, np.stack([same, same * odds], axis=-1)], axis=-1)


def chance(evidence: Floats, weights: Floats) -> Floats:
    """The chance that the full model has the same top class. `weights` follow `GateWeights`."""
    chances: Floats = 1 / (1 + np.exp(-(evidence @ weights).clip(-_SUREST, _SUREST)))
    return chances
