"""Compares frozen bodies, each with its best head, by cross-validation.

Effort goes where there is promise. A first round compares every body on few images, and builds
cheaper variants of only the best. If more images could help, a second round gives them to a
shortlist.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.bounds import provable_share
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.candidates.heads import with_best_head
from dfbnet.export.optimizer.candidates.kind import Candidate, PricedBody
from dfbnet.export.optimizer.plan import Plan, rank_plans
from dfbnet.export.optimizer.scarce_flags import MOST_COMPARED, SearchShare
from dfbnet.export.optimizer.scores import Outputs, finite, scorable
from dfbnet.export.optimizer.targets import Targets

log = logging.getLogger(__name__)

FIRST_ROUND = range(300, 1000)
# Promising: cascades among this many best plans, and single exits with this share of the best gain.
_PROMISING, _CONTENDS = 3, 0.88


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
        bodies, usable = with_finite_outputs(bodies, scorable(logits, used), goal)
        candidates = [candidate(body, usable) for body in track(bodies, "Fitting heads")]
        budget = changes_allowed(left_to_prove, goal)
        plans = rank_plans(candidates, targets := targets_of(usable), budget)
        singles = [plan for plan in plans if len(plan.branches) == 1]
        return SearchRound(plans, singles, [], used, targets, targets, budget)

    most = min(share.images, MOST_COMPARED)
    few = min(most, max(FIRST_ROUND.start, min(images // 4, FIRST_ROUND.stop)))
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


def changes_allowed(left_to_prove: int, goal: Goal) -> float:
    """The share of answers that may change. With too few images for a proof, about the goal."""
    return provable_share(left_to_prove, goal.bound, goal.confidence) or goal.bound / 2


def _cheaper_variants(found: SearchRound, opened: set[PricedBody]) -> list[PricedBody]:
    """Variants of promising bodies that are not in `opened`. A variant never answers more."""
    new = [item.priced for item in found.promising if item.priced not in opened]
    opened.update(new)
    return [variant for body in new for variant in body.cheaper() if variant.cost < body.cost]


def with_finite_outputs(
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
