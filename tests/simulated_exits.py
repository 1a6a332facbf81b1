"""Exits with made-up scores, for the tests of the search and the proof."""

import numpy as np

from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL


def simulated_model(exits, images):
    """Ten classes, and exits that see the same signal with less noise, at a rising cost."""
    random = np.random.default_rng(0)
    truth = random.integers(10, size=images)
    signal = np.eye(10)[truth] * random.gamma(4, 1.2, (images, 1))
    signal += random.normal(size=signal.shape)
    noise = np.linspace(1, 0.2, exits)[:, None, None] * random.normal(size=(exits, images, 10))
    weights = np.exp(1.5 * (signal + noise))
    scores = (weights / weights.sum(axis=2, keepdims=True)).astype(np.float32)
    times = np.geomspace(0.15, 1.2, exits)
    return (
        ExitAnswers.from_scores(scores, ONE_LABEL),
        truth,
        Costs(np.append(times, times[-1]), main_ms=1),
    )
