"""The fastest thresholds for which a bound can be proved: Learn-then-Test.

Angelopoulos et al., 2021. One part of the sample puts candidates in order. The rest tests them in
that order and stops at the first failure, so that however many pass, the chance that any bad one
does is that of a single test.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.calibration.bounds import fewest_tested, is_proved
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import Classes, ExitAnswers
from dfbnet.engines.evaluation.paired import accuracy_losses
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at

_SEED = 0
# One image in this many orders the candidates.
_ORDERING = 5


@dataclass(frozen=True)
class Goal:
    risk: Risk
    bound: float
    confidence: float

    def __str__(self) -> str:
        return (
            f"at most {self.bound * 100:g}% {self.risk.replace('_', ' ')} "
            f"at {self.confidence * 100:g}% confidence"
        )

    def require_images(self, count: int) -> None:
        tested = fewest_tested(self.risk, self.bound, self.confidence)
        needed = max(_ORDERING, tested + (tested - 1) // (_ORDERING - 1))
        if count < needed:
            raise DfbnetError(
                f"proving {self} needs at least {needed} images in all ({tested} to test on, the "
                f"rest to order the candidates), and there are {count}; more give more speed"
            )


@dataclass(frozen=True)
class Proof:
    thresholds: Thresholds
    tested: int
    observed: float


def losses(record: ExitAnswers, answers: Classes, truth: Classes | None) -> NDArray[np.int8]:
    """Per image: the loss of accuracy or, without `truth`, whether the answer changed."""
    if truth is None:
        return np.asarray(answers != record.main_answers, np.int8)
    return accuracy_losses(answers, record.main_answers, truth)


def certify(record: ExitAnswers, truth: Classes | None, costs: Costs, goal: Goal) -> Proof | None:
    """None if nothing that lets an image leave early can be proved."""
    goal.require_images(len(record))
    shuffled = np.random.default_rng(_SEED).permutation(len(record))
    parts = np.split(shuffled, [len(record) // _ORDERING])
    ordering, testing = map(record.select, parts)
    ordering_truth = testing_truth = None
    if goal.risk == "accuracy_loss":
        assert truth is not None
        ordering_truth, testing_truth = (truth[part] for part in parts)

    best, best_rank = None, (np.inf, np.inf)
    for thresholds in candidates(ordering, costs, ordering_truth):
        taken, answers = testing.replay(thresholds)
        lost = losses(testing, answers, testing_truth)
        if not is_proved(goal.risk, lost, goal.bound, goal.confidence):
            break
        # All that passed are proved together, so choosing among them is free.
        rank = (costs.ms(taken), float(lost.mean()))
        if rank < best_rank and (taken < record.exits - 1).any():
            best, best_rank = Proof(thresholds, len(testing), rank[1]), rank
    return best


def reach_speedup(
    record: ExitAnswers, truth: Classes | None, costs: Costs, target: float
) -> Thresholds:
    """The most accurate thresholds that are this fast on the sample. Nothing is proved."""
    ranked, fastest = [], 0.0
    closed = leaving_at(record.exits - 1, record.exits)
    for thresholds in (closed, *candidates(record, costs, truth)):
        taken, answers = record.replay(thresholds)
        speedup = costs.speedup(taken)
        fastest = max(fastest, speedup)
        if speedup >= target:
            ranked.append((losses(record, answers, truth).sum(), -speedup, thresholds))
    if not ranked:
        raise DfbnetError(
            f"a speed-up of {target:g} cannot be reached: the most that this model gives here is "
            f"{fastest:.2f}; the bundle is unchanged"
        )
    return min(ranked)[-1]
