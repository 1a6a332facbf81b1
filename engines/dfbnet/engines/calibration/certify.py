"""The fastest thresholds for which a bound can be proved: Learn-then-Test.

Angelopoulos et al., 2021. One part of the sample puts candidates in order. The rest tests them in
that order and stops at the first failure, so that however many pass, the chance that any bad one
does is that of a single test.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dfbnet.engines.bundle.certificate import Certificate, Risk
from dfbnet.engines.calibration.bounds import fewest_tested, is_proved
from dfbnet.engines.calibration.parts import ORDERING, Parts
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.calibration.trials import ThresholdTrial, until_one_fails
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import Classes, ExitAnswers
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import Thresholds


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
        needed = max(ORDERING, tested + (tested - 1) // (ORDERING - 1))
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

    def certificate(self, goal: Goal, model: Model, sample_size: int) -> Certificate:
        manifest = model.bundle.manifest
        return Certificate(
            **vars(goal),
            **vars(self),
            sample_size=sample_size,
            segments=model.segment_hashes,
            precision=manifest.precision,
            preprocessing=manifest.preprocessing,
            resizing=model.resizing,
            backend=model.backend,
        )


def certify(
    record: ExitAnswers, truth: Classes | None, costs: Costs, goal: Goal, parts: Parts | None = None
) -> Proof | None:
    """None if nothing that lets an image leave early can be proved."""
    parts = parts or Parts.at_random(np.arange(len(record)))
    goal.require_images(len(parts.ordering) + len(parts.distinct))
    assert truth is not None or goal.risk == "disagreement"
    truth = truth if goal.risk == "accuracy_loss" else None
    labels = None if truth is None else truth[parts.ordering]
    in_order = candidates(record.select(parts.ordering), costs, labels)
    return prove(in_order, record, truth, parts.tests, costs, goal)


def prove(
    in_order: Sequence[Thresholds],
    record: ExitAnswers,
    truth: Classes | None,
    tests: Sequence[Classes],
    costs: Costs,
    goal: Goal,
) -> Proof | None:
    """A candidate must pass on each of `tests`, of which the first has shaped nothing."""

    def is_within_bound(trial: ThresholdTrial) -> bool:
        return all(
            is_proved(goal.risk, trial.losses[images], goal.bound, goal.confidence)
            for images in tests
        )

    fresh = tests[0]
    proved = until_one_fails(in_order, record, truth, is_within_bound)
    # All that passed are proved together, so choosing among them is free. Of equals, thresholds
    # of 0 are the best, since the first exit then needs nothing behind it.
    best = min(
        (trial for trial in proved if (trial.outcomes[fresh] < record.exits - 1).any()),
        key=lambda trial: (
            costs.ms(trial.outcomes[fresh]),
            trial.losses[fresh].mean(),
            any(trial.thresholds),
        ),
        default=None,
    )
    if best is None:
        return None
    return Proof(best.thresholds, len(fresh), max(float(best.losses[i].mean()) for i in tests))
