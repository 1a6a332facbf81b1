"""A plan: early exits in order, their gates, and the time that they save on held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dfbnet.engines.bundle.task_spec import GateSpec
from dfbnet.engines.calibration.search import candidates as thresholds_to_try
from dfbnet.engines.calibration.trials import ThresholdTrial, until_one_fails
from dfbnet.engines.calibration.uncertified import expected_speedup
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.export.optimizer.branch_answers import BranchAnswers
from dfbnet.export.optimizer.candidates.heads import with_answers
from dfbnet.export.optimizer.candidates.kind import Candidate
from dfbnet.export.optimizer.targets import Targets

_MOST_BRANCHES = 3
# The best pair need not hold the best single branch, so several plans are extended.
_BEAM_WIDTH = 4
# A longer plan that is faster by less than this may be so by chance.
_GAIN_PER_BRANCH = 1.04
# An exit's probabilities are fitted to at least this many images.
_FEWEST_LEAVING = 50
# Below this speed-up, the gain is within the error of the estimate.
WORTHWHILE = 1.1


@dataclass(frozen=True)
class Plan:
    branches: tuple[Candidate, ...]
    # Each branch's answers, with its gate fitted behind the branch before it.
    answers: tuple[BranchAnswers, ...]
    record: ExitAnswers
    # The answers that choose thresholds, or put them in order for the proof.
    ordering: ExitAnswers
    # In units of the full model's time.
    costs: Costs
    speedup: float

    @classmethod
    def of(
        cls,
        candidates: Sequence[Candidate],
        targets: Targets,
        budget: float,
        gates_of: "Plan | None" = None,
    ) -> Self:
        """`budget` is the share of answers that may change.

        A gate is a calibrated chance, so it carries over to a better version of the same exit.
        `gates_of` lends its gates, and their order, where it has far more images to fit them to.
        """
        branches = sorted(candidates, key=lambda item: (item.priced.body.fork, item.priced.cost))
        count = min(len(targets), *(len(item.predictions) for item in branches))
        answers: list[BranchAnswers] = []
        for place, item in enumerate(branches):
            own = item.predictions[-count:]
            lent = gates_of.answers[place].weights if gates_of else None
            if answers or lent:
                own = own.after(answers[-1] if answers else None, lent)
            answers.append(own)
        # The full model always answers, so its confidence and the fused class are never read.
        full = targets.decisions[-count:]
        record = ExitAnswers(
            np.array([*(item.confidences for item in answers), np.ones(count)]),
            np.array([*(item.decisions for item in answers), full, full]),
            targets.task,
            targets.task.risk,
        )
        spent = np.cumsum([item.priced.cost for item in branches])
        early = spent + [item.priced.trunk_cost for item in branches]
        costs = Costs(np.array([*early, 1 + spent[-1], 1 + spent[-1]]), main_ms=1)
        speedup = expected_speedup(record, costs, budget)
        ordering = gates_of.record if gates_of else record
        return cls(tuple(branches), tuple(answers), record, ordering, costs, speedup)

    def unbiased(self, budget: float) -> Self:
        """With each exit's probabilities fitted to the full model's, on the images it answers."""
        record, weights = self.record, self.record.task.flag_weights

        def is_within(trial: ThresholdTrial) -> bool:
            by_flag = weights * trial.lost_flags.mean(axis=0)
            return bool(by_flag.max(initial=trial.losses.mean()) <= budget)

        taken = np.full(len(record), record.exits - 1)
        for trial in until_one_fails(
            thresholds_to_try(record, self.costs), record, None, is_within
        ):
            taken = trial.outcomes
        answers = []
        for index, own in enumerate(self.answers):
            # The images that leave here, and then the most confident of those that go on.
            in_order = np.lexsort([-own.confidences, taken < index])
            answers.append(
                own.unbiased_on(in_order[: max((taken == index).sum(), _FEWEST_LEAVING)])
            )
        pairs = zip(self.branches, answers, strict=True)
        return replace(
            self,
            branches=tuple(with_answers(*pair, record.task) for pair in pairs),
            answers=tuple(answers),
            record=replace(record, missed_scores=np.array([own.missed_scores for own in answers])),
        )

    @property
    def merit(self) -> float:
        return self.speedup / _GAIN_PER_BRANCH ** len(self.branches)

    @property
    def gate(self) -> GateSpec:
        sharpness = tuple(item.sharpness for item in self.answers)
        if weights := tuple(item.weights for item in self.answers if item.weights):
            return GateSpec(kind="learned", sharpness=sharpness, weights=weights)
        curves = tuple(item.curves for item in self.answers if item.curves)
        fitted = {"sharpness": sharpness, "curves": curves}
        return self.record.task.gate_spec.model_copy(update=fitted)

    @property
    def has_small_network(self) -> bool:
        return any(item.priced.body.small_network for item in self.branches)

    @property
    def has_int8(self) -> bool:
        return any(item.priced.body.int8 for item in self.branches)


def rank_plans(candidates: Sequence[Candidate], targets: Targets, budget: float) -> list[Plan]:
    """Every plan that a beam search tried. The one to keep comes first."""
    plans: dict[frozenset[Candidate], Plan] = {}
    beam: list[frozenset[Candidate]] = [frozenset()]
    for _ in range(_MOST_BRANCHES):
        longer = dict.fromkeys(
            chosen | {item} for chosen in beam for item in candidates if item not in chosen
        )
        for chosen in longer:
            plans[chosen] = Plan.of([c for c in candidates if c in chosen], targets, budget)
        beam = sorted(longer, key=lambda chosen: -plans[chosen].speedup)[:_BEAM_WIDTH]
    return sorted(plans.values(), key=lambda plan: plan.merit, reverse=True)
