"""Which candidates to keep, and in what order: those that save the most time on held-out images.

Effort goes where there is promise. A first round compares every body on few images, and builds
cheaper variants of only the best. If more images could help, a second round gives them to a
shortlist. Then the best is trained on all of the search's share. No other image is read.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.task_spec import GateSpec
from dfbnet.engines.calibration.bounds import provable_share
from dfbnet.engines.calibration.search import candidates as thresholds_to_try
from dfbnet.engines.calibration.trials import ThresholdTrial, until_one_fails
from dfbnet.engines.calibration.uncertified import expected_speedup
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.branch_answers import BranchAnswers
from dfbnet.export.optimizer.candidates.heads import (
    FOLDS,
    with_answers,
    with_best_head,
    with_own_head,
)
from dfbnet.export.optimizer.candidates.kind import (
    TOO_EXPENSIVE,
    Candidate,
    Context,
    Kind,
    PricedBody,
    TrainingSplit,
)
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.export.optimizer.scarce_flags import MOST_COMPARED, SearchShare
from dfbnet.export.optimizer.scores import Outputs, finite, scorable
from dfbnet.export.optimizer.targets import Targets

log = logging.getLogger(__name__)

_FIRST_ROUND = range(300, 1000)
# The most logits of the model that training holds in memory.
_MOST_TARGETS = 10**8
# Promising: cascades among this many best plans, and single exits with this share of the best gain.
_PROMISING, _CONTENDS = 3, 0.88
_MOST_BRANCHES = 3
# The best pair need not hold the best single branch, so several plans are extended.
_BEAM_WIDTH = 4
# A longer plan that is faster by less than this may be so by chance.
_GAIN_PER_BRANCH = 1.04
# A trained branch must win by this / sqrt(held-out images): 4% for 600.
_DOUBT_OF_TRAINING = 1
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
    # In units of the full model's time.
    costs: Costs
    speedup: float

    @classmethod
    def of(cls, candidates: Sequence[Candidate], targets: Targets, budget: float) -> Self:
        """`budget` is the share of answers that may change."""
        branches = sorted(candidates, key=lambda item: (item.priced.body.fork, item.priced.cost))
        count = min(len(targets), *(len(item.predictions) for item in branches))
        answers = [branches[0].predictions.last(count)]
        for item in branches[1:]:
            answers.append(item.predictions.last(count).after(answers[-1]))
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
        return cls(tuple(branches), tuple(answers), record, costs, speedup)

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
        return self.record.task.gate_spec.model_copy(update={"sharpness": sharpness})

    @property
    def has_int8(self) -> bool:
        return any(item.priced.body.int8 for item in self.branches)


@dataclass(frozen=True)
class Search:
    # None if nothing is cheap enough to try.
    plan: Plan | None = None
    # Each candidate as the only early exit.
    tried: Sequence[Plan] = ()
    # The search took this many images from the front of the sample, and could not score these.
    used: int = 0
    skipped: tuple[ImageFile, ...] = ()
    # The model in int8 with no cascade: a baseline, and also a possible plan.
    int8_alone: Plan | None = None

    def require_gain(self) -> None:
        if self.plan is None:
            raise NoGainError("no candidate exit is cheap enough, compared with your model")
        if self.plan.speedup < WORTHWHILE:
            raise NoGainError(
                f"the best exits would give only {self.plan.speedup:.2f}x, as they are too "
                "expensive or too seldom confident. More images, a larger --max-disagreement or "
                "--branch-from may help"
            )
        log.info("Keeping: %s", "; then ".join(item.description for item in self.plan.branches))


@dataclass(frozen=True)
class SearchRound:
    # The best comes first.
    plans: list[Plan]
    singles: list[Plan]
    # The single-exit plans of the bodies that did not reach this round.
    dropped: list[Plan]
    used: int
    targets: Targets
    # The targets of the first round, which every body has been run on.
    first_targets: Targets
    # The share of changed answers that the other images could still prove to be within the goal.
    budget: float

    @property
    def promising(self) -> list[Candidate]:
        fastest = max((plan.speedup for plan in self.singles), default=0)
        cascades = (plan for plan in self.plans[:_PROMISING] if plan.speedup > fastest)
        alone = (plan for plan in self.singles if plan.speedup >= _CONTENDS * fastest)
        return [*dict.fromkeys(item for plan in (*cascades, *alone) for item in plan.branches)]


def choose_plan(
    context: Context, kinds: Sequence[Kind], bodies: Sequence[PricedBody], goal: Goal
) -> Search:
    if not (cheap := [body for body in bodies if body.cost < TOO_EXPENSIVE]):
        return Search()
    sample, logits = context.sample, context.scorer.logits
    wants_more = any(kind.needs_many_images() for kind in kinds)
    found = compare_bodies(cheap, context.share, logits, len(sample), goal, wants_more)
    targets, budget, used = found.targets, found.budget, found.used
    tried = found.singles + found.dropped
    plan, usable = next(iter(found.plans), None), set(targets.images)

    if plan and used == min(context.share.images, MOST_COMPARED) and context.budget.seconds:
        end = max(used, min(context.share.images, _MOST_TARGETS // targets.logits.shape[1]))
        split, seconds = _split(context, found, end), context.budget.seconds
        trained, held_out = _train(context, kinds, split, found), split.held_out
        # Even training that diverged has influenced the plan, so the proof loses its images.
        if context.budget.seconds < seconds:
            used, usable = end, usable | {*split.training.images}
        if trained:
            to_beat = Plan.of(plan.branches, held_out, budget).speedup
            ranked = rank_plans([*found.promising, *trained], held_out, budget)
            challenger = next(item for item in ranked if {*item.branches} & {*trained})
            if challenger.speedup > (1 + _DOUBT_OF_TRAINING / len(held_out) ** 0.5) * to_beat:
                plan = challenger
            tried = [*tried, *(Plan.of([item], held_out, budget) for item in trained)]

    skipped = tuple(sample.select(sorted({*range(used)} - usable)).paths)
    for path in skipped:
        log.warning("Skipped %s: its scores are not finite", path)
    if not plan:
        return Search(skipped=skipped)
    alone = _int8_alone(bodies, found.first_targets)
    # Settled before the proof, since proving both and keeping the better would void it.
    if alone and alone.branches[0].disagreement <= budget and alone.merit >= plan.merit:
        alone = alone.unbiased(1)
        return Search(alone, tried, used, skipped, alone)
    return Search(plan.unbiased(budget), tried, used, skipped, alone)


def compare_bodies(
    bodies: Sequence[PricedBody],
    share: SearchShare,
    logits: Outputs,
    images: int,
    goal: Goal,
    wants_more: bool = False,
) -> SearchRound:
    """The best plans of frozen bodies, each with its best head, for a sample of `images`."""

    @cache
    def targets_of(usable: tuple[int, ...]) -> Targets:
        return Targets.of(share.task, logits, usable)

    @cache
    def candidate(body: PricedBody, usable: tuple[int, ...]) -> Candidate:
        return with_best_head(body, targets_of(usable))

    def round_of(bodies: Sequence[PricedBody], used: int, left_to_prove: int) -> SearchRound:
        log.info("Comparing %d branches on %d images", len(bodies), used)
        bodies, usable = _with_finite_outputs(bodies, scorable(logits, used), goal)
        candidates = [candidate(body, usable) for body in track(bodies, "Fitting heads")]
        # With too few images for a proof, the plan is still chosen for about the goal.
        budget = provable_share(left_to_prove, goal.bound, goal.confidence) or goal.bound / 2
        plans = rank_plans(candidates, targets := targets_of(usable), budget)
        singles = [plan for plan in plans if len(plan.branches) == 1]
        return SearchRound(plans, singles, [], used, targets, targets, budget)

    most = min(share.images, MOST_COMPARED)
    few = min(most, max(_FIRST_ROUND.start, min(images // 4, _FIRST_ROUND.stop)))
    first, opened = round_of(bodies, few, images - few), set[PricedBody]()
    while variants := _cheaper_variants(first, opened):
        bodies = [*(plan.branches[0].priced for plan in first.singles), *variants]
        first = round_of(bodies, few, images - few)
    best = [branch for plan in first.plans[:1] for branch in plan.branches]
    if few == most or not any(item.is_fitted or goal.min_recall or wants_more for item in best):
        return first
    second = round_of(
        kept := [item.priced for item in first.promising], most, images - share.images
    )
    dropped = [plan for plan in first.singles if plan.branches[0].priced not in kept]
    return replace(second, dropped=dropped, first_targets=first.targets)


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


def _cheaper_variants(found: SearchRound, opened: set[PricedBody]) -> list[PricedBody]:
    """Variants of promising bodies that are not in `opened`. A variant never answers more."""
    new = [item.priced for item in found.promising if item.priced not in opened]
    opened.update(new)
    return [variant for body in new for variant in body.cheaper() if variant.cost < body.cost]


def _split(context: Context, found: SearchRound, end: int) -> TrainingSplit:
    """The images up to `end`, with the last fold of the frozen candidates held out."""
    logits, task, frozen = context.scorer.logits, context.share.task, found.targets
    split, others = len(frozen) - len(frozen) // FOLDS, range(found.used, end)
    images = [*frozen.images[:split], *(finite(logits, others) if others else ())]
    return TrainingSplit(Targets.of(task, logits, images), frozen[split:])


def _train(
    context: Context, kinds: Sequence[Kind], split: TrainingSplit, found: SearchRound
) -> list[Candidate]:
    device = context.teacher.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        return [new for kind in kinds for new in kind.trained_branches(split, found.promising)]


def _with_finite_outputs(
    bodies: Sequence[PricedBody], images: Sequence[int], goal: Goal
) -> tuple[list[PricedBody], tuple[int, ...]]:
    """Drops the few images on which a body fails or, past the bound, drops the body."""
    kept, usable = [], set(images)
    most_failures = max(1, min(goal.bound, 0.1) * len(images))
    for priced in bodies:
        own = finite(priced.outputs, images)
        if (failed := len(images) - len(own)) > most_failures:
            name = priced.body.description
            log.warning("Not trying %s: its scores are not finite for %d images", name, failed)
        else:
            kept.append(priced)
            usable &= set(own)
    return kept, tuple(sorted(usable))


def _int8_alone(bodies: Sequence[PricedBody], targets: Targets) -> Plan | None:
    """The plan whose one branch is the model in int8. At the threshold 0, nothing else runs."""
    priced = next((item for item in bodies if item.body.is_the_whole_model), None)
    if not priced or not (branch := with_own_head(priced, targets)):
        return None
    return replace(Plan.of([branch], targets, 0), speedup=1 / priced.cost)
