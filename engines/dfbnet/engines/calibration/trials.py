"""What a set of thresholds does on some images. Every choice of thresholds rests on this."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import numpy as np

from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.paired import accuracy_losses
from dfbnet.engines.runtime.decision import outcomes
from dfbnet.engines.runtime.task import Classes, Floats, Mask
from dfbnet.engines.runtime.thresholds import Thresholds


@dataclass(frozen=True)
class ThresholdTrial:
    thresholds: Thresholds
    # For each image: its exit from 0, with fusion last.
    outcomes: Classes
    # For each image: the loss of accuracy or, without labels, what `ExitAnswers.risk` counts.
    losses: Floats
    # (images, flags).
    lost_flags: Mask

    @classmethod
    def run(cls, thresholds: Thresholds, answers: ExitAnswers, truth: Classes | None) -> Self:
        taken = outcomes(answers.confidences, thresholds)
        answered = taken, np.arange(len(taken))
        if truth is None:
            losses = answers.losses[answered]
        else:
            tops = answers.task.top(answers.decisions)
            losses = accuracy_losses(tops[answered], tops[answers.exits - 1], truth)
        lost_flags = answers.lost_flags[answered]
        if answers.gpu_decoded is not None:
            # The load decides which decoder an image gets, so the worse of the two counts.
            task, (_, on_gpu) = answers.task, answers.gpu_decoded.replay(thresholds)
            if truth is None:
                # The guard may send any image on to the full model, so that answer counts too.
                both = np.array([on_gpu, answers.gpu_decoded.full_answers])
                others = task.losses(both, answers.full_answers, answers.risk).max(axis=0)
                lost_flags = lost_flags | (answers.flagged & ~answers.gpu_decoded.flagged)
            else:
                others = accuracy_losses(task.top(on_gpu), task.top(answers.full_answers), truth)
            losses = np.maximum(losses, others)
            lost_flags = lost_flags | (answers.flagged & ~task.flagged(on_gpu))
        return cls(thresholds, taken, losses, lost_flags)


def until_one_fails(
    in_order: Iterable[Thresholds],
    answers: ExitAnswers,
    truth: Classes | None,
    holds: Callable[[ThresholdTrial], bool],
) -> Iterator[ThresholdTrial]:
    """Fixed-sequence testing: however many pass, the error rate is that of a single test."""
    return takewhile(holds, (ThresholdTrial.run(item, answers, truth) for item in in_order))
