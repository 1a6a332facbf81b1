"""Thresholds that are worth trying, from the most cautious to the fastest.

Each minimises `changed answers + price * time` for some price of time. As the price rises, they
trace the best trade-off between the two. That takes work linear in the images, where a grid would
be exponential in the exits. Nothing here affects whether a certificate is valid, only how fast the
certified thresholds are.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy.special import expit, logit
from scipy.stats import rankdata

from dfbnet.engines.calibration.logistic import fit_logistic
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.decision import outcomes, passes
from dfbnet.engines.runtime.task import Classes, Confidences, Floats, Mask
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at

# In changed answers per full pass of the chain.
_PRICES = np.geomspace(1e-5, 100, 320)
_FUSION_CHOICES = (0.0, 0.5, 0.75, 0.9)
_LEVELS = 400
# In levels, of which each lets a quarter of a percent of the images through.
_LONGEST_STEP = 2
# The usual penalty acts like five extra losses, which would swamp those of a rare flag.
_RARE_INTERCEPT_PENALTY = 0.1


def candidates(
    answers: ExitAnswers, costs: Costs, truth: Classes | None = None
) -> list[Thresholds]:
    """Fusion is on where it raises accuracy. It is off without `truth`, or with flags."""
    early, task = range(answers.exits - 1), answers.task
    risks = modelled_losses(answers) + modelled_lost_flags(answers) @ task.flag_weights
    times = costs.outcome_ms[:-1, None] / costs.outcome_ms[-1]
    levels = [_levels(answers.confidences[index], task.least_threshold) for index in early]
    # How many of an exit's levels each image passes.
    passed = [np.searchsorted(levels[index], answers.confidences[index]) for index in early]
    images = np.arange(len(answers))

    thresholds = list(leaving_at(answers.exits - 1, answers.exits))
    # Each optimum, as its places among the levels. The first has every exit closed.
    places = [len(item) - 1 for item in levels]
    optima = [tuple(places)]
    for price in _PRICES:
        objective = risks + price * times
        # Prices are close, so one sweep from the last optimum is enough to follow it.
        for index in reversed(early):
            thresholds[index] = 1.0
            if_closed = outcomes(answers.confidences, thresholds)
            gain = (objective[if_closed, images] - objective[index]) * (if_closed > index)
            by_count = np.bincount(passed[index], gain, minlength=len(levels[index]) + 1)
            by_level = by_count[::-1].cumsum()[::-1][1:]
            # Ties go to the strictest level, since a level that no image needed is untested.
            places[index] = len(by_level) - 1 - int(by_level[::-1].argmax())
            thresholds[index] = float(levels[index][places[index]])
        optima.append(tuple(places))
    found = dict.fromkeys(
        (*(float(levels[index][place]) for index, place in enumerate(step)), 0.0)
        for step in _in_small_steps([*optima, (0,) * len(early)])
        if step != optima[0]
    )
    if truth is None or task.flag_labels:
        return list(found)
    return [with_best_fusion(answers, item, truth) for item in found]


def modelled_losses(answers: ExitAnswers) -> Floats:
    """What each image is expected to lose at each exit: (exits, images).

    Raw counts would lead the search to gaps between a few mistakes, which new images do not share.
    """
    expected = np.zeros(answers.confidences.shape)
    for index in range(answers.exits - 1):
        # One mistake more than was seen, weighted to low confidence. An exit that made none here
        # then still opens gradually.
        doubt = 2 * rankdata(-answers.confidences[index]) / len(answers) ** 2
        expected[index] = _fitted(answers, index, answers.losses[index]) + doubt
    return expected


def modelled_lost_flags(answers: ExitAnswers) -> Floats:
    """Each flag's chance of being lost, by image and exit: (exits, images, flags)."""
    expected = np.zeros((*answers.confidences.shape, len(answers.task.flag_labels)))
    for index, flag in np.ndindex(answers.exits - 1, expected.shape[2]):
        expected[index, :, flag] = _fitted(
            answers, index, answers.lost_flags[index, :, flag], _RARE_INTERCEPT_PENALTY
        )
    return expected


def _in_small_steps(optima: list[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """The optimum can jump as the price rises, and the bound may lie halfway across the gap."""
    for start, end in pairwise(optima):
        steps = math.ceil(np.abs(np.subtract(end, start)).max(initial=0) / _LONGEST_STEP)
        yield from map(tuple, np.linspace(start, end, steps + 1)[1:].round().astype(int).tolist())


def with_best_fusion(answers: ExitAnswers, thresholds: Thresholds, truth: Classes) -> Thresholds:
    """Fusion costs no time, so accuracy alone decides. It stays off unless it gains."""
    last = answers.exits - 1
    reaching = outcomes(answers.confidences, thresholds) >= last
    right, right_if_fused = answers.task.top(answers.decisions[last:, reaching]) == truth[reaching]
    confidences = answers.confidences[last, reaching]
    correct = [
        np.where(passes(confidences, choice), right, right_if_fused).sum()
        for choice in _FUSION_CHOICES
    ]
    return (*thresholds[:last], _FUSION_CHOICES[int(np.argmax(correct))])


def _levels(confidences: Confidences, least: float) -> Floats:
    """Quantiles from `least` to 1, rounded to numbers that a person can read and retype."""
    quantiles = np.quantile(confidences, np.linspace(0, 1, _LEVELS))
    digits = 2 - np.floor(np.log10(np.clip(np.minimum(quantiles, 1 - quantiles), 1e-7, 1)))
    rounded = map(round, quantiles.tolist(), digits.astype(int).tolist())
    return np.unique(np.maximum([0, 1, *rounded], least))


def _fitted(
    answers: ExitAnswers, index: int, losses: Floats | Mask, intercept_penalty: float = 1
) -> Floats:
    """An exit's losses, by logistic regression on the gates."""
    # With flags, the full model's gate would leak which images it flags.
    gates = answers.confidences[:-1] if answers.task.flag_labels else answers.confidences
    evidence = logit(np.clip(gates.T, 1e-6, 1 - 1e-6))
    features = np.column_stack([np.ones(len(answers)), evidence - evidence.mean(axis=0)])
    # An exit that raises a flag never answers, so what it would lose there says nothing.
    may_leave = answers.confidences[index] >= answers.task.least_threshold
    penalties = np.array([intercept_penalty, *np.ones(len(gates))])
    fitted: Floats = expit(
        features @ fit_logistic(features[may_leave], losses[may_leave], penalties)
    )
    return fitted
