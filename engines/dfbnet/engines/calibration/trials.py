"""What a set of thresholds does on some images. Every choice of thresholds rests on this."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.evaluation.exit_answers import Classes, ExitAnswers
from dfbnet.engines.evaluation.paired import accuracy_losses
from dfbnet.engines.runtime.thresholds import Thresholds


@dataclass(frozen=True)
class ThresholdTrial:
    thresholds: Thresholds
    # For each image: its exit from 0, with fusion last.
    outcomes: Classes
    # For each image: the loss of accuracy or, without labels, whether its answer changed.
    losses: NDArray[np.int8]

    @classmethod
    def run(cls, thresholds: Thresholds, record: ExitAnswers, truth: Classes | None) -> Self:
        outcomes, answers = record.replay(thresholds)
        if truth is None:
            return cls(thresholds, outcomes, record.changed(answers).astype(np.int8))
        return cls(thresholds, outcomes, accuracy_losses(answers, record.main_answers, truth))


def until_one_fails(
    in_order: Iterable[Thresholds],
    record: ExitAnswers,
    truth: Classes | None,
    holds: Callable[[ThresholdTrial], bool],
) -> Iterator[ThresholdTrial]:
    """However many pass, the chance that a bad one is among them is that of a single test."""
    return takewhile(holds, (ThresholdTrial.run(item, record, truth) for item in in_order))
