"""Which candidates to keep, and in what order: those that save the most time on held-out images.

It takes as few images as it needs, since each one is lost to the proof. A first round takes a
quarter of them, from 300 to 1,000 but never over half. Only if its best plan has a fitted head,
which more images would improve, or if there are flags, does a second take all of the search's
share. No image past those is read.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.task_spec import GateSpec
from dfbnet.engines.calibration.bounds import provable_share
from dfbnet.engines.calibration.uncertified import expected_speedup
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.candidates.heads import with_best_head, with_own_head
from dfbnet.export.optimizer.candidates.kind import TOO_DEAR, Candidate, Context, Kind, PricedBody
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.export.optimizer.scarce_flags import SearchShare
from dfbnet.export.optimizer.scores import Outputs, finite, scorable
from dfbnet.export.optimizer.targets import Targets

log = logging.getLogger(__name__)

_FIRST_ROUND = range(300, 1000)
# The bodies of this many of the best plans reach the second round.
_SHORTLIST = 8
_MOST_BRANCHES = 3
# The best pair need not hold the best single branch, so several plans are extended.
_BEAM_WIDTH = 4
# A longer plan that is faster by less than this may be so by chance.
_GAIN_PER_BRANCH = 1.04
# A trained branch is judged on few images, so it must win by this much.
_GAIN_BY_TRAINING = 1.1
# Below this speed-up, the gain is within the error of the estimate.
WORTHWHILE = 1.1


@dataclass(frozen=True)
class Plan:
    branches: tuple[Candidate, ...]
    record: ExitAnswers
    # With the main stream alone as 1.
    costs: Costs
    speedup: float

    @classmethod
    def of(cls, candidates: Sequence[Candidate], targets: Targets, budget: float) -> Self:
        """`budget` is the share of answers that may change."""
        branches = sorted(candidates, key=lambda item: (item.priced.body.fork, item.priced.cost))
        predictions = [item.predictions for item in branches]
        count = min(len(targets), *map(len, predictions))
        # The main stream always answers, so its confidence and the fused class are never read.
        main = targets.decisions[-count:]
        record = ExitAnswers(
            np.array([*(item.confidences[-count:] for item in predictions), np.ones(count)]),
            np.array([*(item.decisions[-count:] for item in predictions), main, main]),
            targets.task,
            targets.task.risk,
        )
        spent = np.cumsum([item.priced.cost for item in branches])
        early = spent + [item.priced.trunk_cost for item in branches]
        costs = Costs(np.array([*early, 1 + spent[-1], 1 + spent[-1]]), main_ms=1)
        return cls(tuple(branches), record, costs, expected_speedup(record, costs, budget))

    @property
    def merit(self) -> float:
        return self.speedup / _GAIN_PER_BRANCH ** len(self.branches)

    @property
    def gate(self) -> GateSpec:
        if (gate := self.record.task.gate_spec) == GateSpec():
            return gate
        sharpness = tuple(item.predictions.sharpness for item in self.branches)
        return gate.model_copy(update={"sharpness": sharpness})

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
    skipped: tuple[Path, ...] = ()
    # The model in int8 with no cascade: what a user could do without us, and a plan of its own.
    int8_alone: Plan | None = None

    def require_gain(self) -> None:
        if self.plan is None:
            raise NoGainError("no branch is enough cheaper than the model itself")
        if self.plan.speedup < WORTHWHILE:
            raise NoGainError(
                f"the best branches would give only {self.plan.speedup:.2f}x, as they are too dear "
                "or too seldom sure. More images, a looser bound or --branch-from may change that"
            )
        log.info("Keeping: %s", "; then ".join(item.description for item in self.plan.branches))


@dataclass(frozen=True)
class Round:
    # The one to keep comes first.
    plans: list[Plan]
    singles: list[Plan]
    used: int
    targets: Targets
    # The share of changed answers that the other images could still prove to be within the goal.
    budget: float


def choose_plan(
    context: Context, kinds: Sequence[Kind], bodies: Sequence[PricedBody], goal: Goal
) -> Search:
    if not (cheap := [body for body in bodies if _may_pay(body, bodies)]):
        return Search()
    teacher, sample = context.teacher, context.sample
    at_once = any(kind.needs_all_the_images() for kind in kinds)
    found = compare_bodies(cheap, context.share, context.scorer.logits, len(sample), goal, at_once)
    targets, budget = found.targets, found.budget
    skipped = tuple(sample.select(sorted({*range(found.used)} - {*targets.images})).paths)
    for path in skipped:
        log.warning("Skipped %s: its scores are not finite", path)
    if not (plan := next(iter(found.plans), None)):
        return Search(skipped=skipped)

    with torch.random.fork_rng([teacher.device] if teacher.device.type == "cuda" else []):
        torch.manual_seed(0)
        trained = [new for kind in kinds for new in kind.trained_branches(targets, plan.branches)]
    if trained:
        held_out = targets[-len(trained[0].predictions) :]
        to_beat = rank_plans(plan.branches, held_out, budget)[0].speedup
        rival = rank_plans([*plan.branches, *trained], held_out, budget)[0]
        plan = rival if rival.speedup > _GAIN_BY_TRAINING * to_beat else plan

    alone = _int8_alone(bodies, targets)
    # Settled before the proof, since proving both and keeping the better would void it.
    if alone and alone.branches[0].disagreement <= budget and alone.merit >= plan.merit:
        plan = alone
    tried = [*found.singles, *(Plan.of([item], targets, budget) for item in trained)]
    return Search(plan, tried, found.used, skipped, alone)


def compare_bodies(
    bodies: Sequence[PricedBody],
    share: SearchShare,
    logits: Outputs,
    images: int,
    goal: Goal,
    use_all: bool = False,
) -> Round:
    """The best plans of frozen bodies, each with its best head, for a sample of `images`."""

    def round_of(bodies: Sequence[PricedBody], used: int) -> Round:
        log.info("Comparing %d branches on %d images", len(bodies), used)
        bodies, usable = _with_finite_outputs(bodies, scorable(logits, used), goal)
        targets = Targets.of(share.task, logits, usable)
        candidates = [with_best_head(body, targets) for body in track(bodies, "Fitting heads")]
        # With too few images for a proof, the plan is still chosen for about the goal.
        budget = provable_share(images - used, goal.bound, goal.confidence) or goal.bound / 2
        plans = rank_plans(candidates, targets, budget)
        return Round(plans, [p for p in plans if len(p.branches) == 1], used, targets, budget)

    most, quarter = share.images, max(_FIRST_ROUND.start, min(images // 4, _FIRST_ROUND.stop))
    first = round_of(bodies, most if use_all else min(most, quarter))
    best = [branch for plan in first.plans[:1] for branch in plan.branches]
    if first.used == most or not any(item.is_fitted or goal.min_recall for item in best):
        return first
    kept = dict.fromkeys(item.priced for plan in first.plans[:_SHORTLIST] for item in plan.branches)
    second = round_of(list(kept), most)
    dropped = [plan for plan in first.singles if plan.branches[0].priced not in kept]
    return replace(second, singles=second.singles + dropped)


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


def _may_pay(priced: PricedBody, others: Sequence[PricedBody]) -> bool:
    """Rounding only loses answers, so a body in int8 must be faster than the same in floats."""
    same = (other for other in others if other.body.network is priced.body.network)
    return priced.cost < TOO_DEAR and not any(
        priced.body.int8 and not other.body.int8 and other.cost <= priced.cost for other in same
    )


def most_failures(images: int, goal: Goal) -> float:
    """On how many images a branch's scores may fail to be finite, where the model's are."""
    return max(1, min(goal.bound, 0.1) * images)


def _with_finite_outputs(
    bodies: Sequence[PricedBody], images: Sequence[int], goal: Goal
) -> tuple[list[PricedBody], list[int]]:
    """A few images give way to a body that fails on them. Past the bound, the body gives way."""
    kept, usable = [], set(images)
    for priced in bodies:
        own = finite(priced.outputs, images)
        if (failed := len(images) - len(own)) > most_failures(len(images), goal):
            name = priced.body.description
            log.warning("Not trying %s: its scores are not finite for %d images", name, failed)
        else:
            kept.append(priced)
            usable &= set(own)
    return kept, sorted(usable)


def _int8_alone(bodies: Sequence[PricedBody], targets: Targets) -> Plan | None:
    """Its one branch is meant for the threshold 0, at which nothing else runs."""
    priced = next((item for item in bodies if item.body.is_the_whole_model), None)
    if not priced or not (branch := with_own_head(priced, targets)):
        return None
    return replace(Plan.of([branch], targets, 0), speedup=1 / priced.cost)
