"""Thresholds that come with no proof: for a speed-up, and the defaults of `attach` and `train`."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from dfbnet.engines.bundle.goal import MIN_RECALL
from dfbnet.engines.calibration.class_guard import ClassGuard
from dfbnet.engines.calibration.search import candidates, modelled_losses, modelled_lost_flags
from dfbnet.engines.calibration.trials import ThresholdTrial, until_one_fails
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.paired import mean_and_standard_error
from dfbnet.engines.runtime.task import Classes
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at

_STRICT_TO_PERMISSIVE = (0.999, 0.998, 0.995, *(percent / 100 for percent in range(99, 49, -1)))
_FUSION_CHOICES = (0.0, 0.5, 0.75)
_ONE_SIDED_99 = 2.33
_AROUND = (0.5, 0.75, 1, 1.25, 1.5)


def reach_speedup(
    answers: ExitAnswers, truth: Classes | None, costs: Costs, target: float
) -> Thresholds:
    """The most accurate thresholds that are this fast on the sample."""
    tried = list(_loss_and_speedup(answers, truth, costs))
    fast = [(loss, -speedup, item) for item, loss, speedup in tried if speedup >= target]
    if not fast:
        raise DfbnetError(
            f"a speed-up of {target:g} cannot be reached: the most that this model gives here is "
            f"{max(speedup for *_, speedup in tried):.2f}; the bundle is unchanged"
        )
    return min(fast)[-1]


def fastest_within(
    answers: ExitAnswers,
    costs: Costs,
    disagreements: Sequence[float],
    min_recall: float | None = None,
) -> dict[float, tuple[Thresholds, float]]:
    """For each share of answers that may change: the fastest thresholds, and their speed-up.

    On these images, they also keep the flags, and let no class collapse.
    """
    guard = ClassGuard(answers)

    def is_safe(thresholds: Thresholds) -> bool:
        flags = answers.flag_counts(answers.replay(thresholds)[0])
        keeps_flags = all(
            item.lost <= (1 - (min_recall or MIN_RECALL)) * item.flagged for item in flags
        )
        return keeps_flags and not guard.collapsing(thresholds)

    tried = [trial for trial in _loss_and_speedup(answers, None, costs) if is_safe(trial[0])]
    return {
        limit: max(
            ((item, speedup) for item, loss, speedup in tried if loss <= limit),
            key=lambda pair: pair[1],
        )
        for limit in disagreements
    }


def expected_speedup(answers: ExitAnswers, costs: Costs, changed: float) -> float:
    """The approximate speed-up when this share of answers may change, for comparing exits.

    Counted mistakes are few, and so noisy. They are averaged with modelled ones, and the speed-up
    over a range of shares. A flag's weight puts the images that it may lose on the same scale.
    """
    losses, lost_flags = modelled_losses(answers), modelled_lost_flags(answers)
    images, weights = np.arange(len(answers)), answers.task.flag_weights
    closed = leaving_at(answers.exits - 1, answers.exits)
    tried = []
    for thresholds in (closed, *candidates(answers, costs)):
        trial = ThresholdTrial.run(thresholds, answers, None)
        answered = trial.outcomes, images
        by_flag = weights * (trial.lost_flags + lost_flags[answered]).mean(axis=0)
        loss = by_flag.max(initial=(trial.losses + losses[answered]).mean()) / 2
        if loss > changed * max(_AROUND):
            break
        tried.append((loss, costs.speedup(trial.outcomes)))
    return fmean(max(speed for loss, speed in tried if loss <= changed * by) for by in _AROUND)


def most_permissive_shared(answers: ExitAnswers, truth: Classes, max_loss: float) -> Thresholds:
    """The lowest early threshold whose accuracy loss is below `max_loss`, at 99% confidence.

    This needs no timings, so it suits training, which does not know where the model will run. All
    early exits share the threshold: one number is hard to overfit, and fitted temperatures make it
    mean the same at each.
    """

    def worst_loss(trial: ThresholdTrial) -> float:
        mean, error = mean_and_standard_error(trial.losses)
        return mean + _ONE_SIDED_99 * error

    early = answers.exits - 1
    # Fusion changes many answers either way, so it must gain by more than chance. It is settled
    # first, so that the early exits can spend what it gains.
    closed = (
        ThresholdTrial.run((1.0,) * early + (last,), answers, truth) for last in _FUSION_CHOICES
    )
    chosen = min(closed, key=worst_loss).thresholds
    # With fewer images than this, seeing no loss at all would show nothing (the rule of three).
    if len(truth) * max_loss >= 3:
        lower = [(threshold,) * early + chosen[-1:] for threshold in _STRICT_TO_PERMISSIVE]
        for trial in until_one_fails(lower, answers, truth, lambda t: worst_loss(t) <= max_loss):
            chosen = trial.thresholds
    return chosen


def _loss_and_speedup(
    answers: ExitAnswers, truth: Classes | None, costs: Costs
) -> Iterator[tuple[Thresholds, float, float]]:
    closed = leaving_at(answers.exits - 1, answers.exits)
    for thresholds in (closed, *candidates(answers, costs, truth)):
        trial = ThresholdTrial.run(thresholds, answers, truth)
        yield thresholds, float(trial.losses.mean()), costs.speedup(trial.outcomes)
