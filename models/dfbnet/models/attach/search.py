"""Choosing a plan with as few images as it needs, since each one is lost to the proof.

A first look takes a quarter of them. Only if its best plan has a fitted head, which more images
would improve, does a second take half. Nothing here reads any image past those.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from dfbnet.engines.calibration.bounds import provable_share
from dfbnet.engines.calibration.certify import Goal
from dfbnet.engines.terminal import track
from dfbnet.models.attach.answers import Targets
from dfbnet.models.attach.candidate import Outputs, TimedBody
from dfbnet.models.attach.heads import best_candidate
from dfbnet.models.attach.plan import Plan, rank_plans

log = logging.getLogger(__name__)

_FIRST_LOOK = range(300, 1000)
# The bodies of this many of the best plans get the second look.
_SHORTLIST = 8


@dataclass(frozen=True)
class SearchResult:
    # The one to keep comes first.
    plans: list[Plan]
    # For the images that were used.
    targets: Targets
    # The share of changed answers that the other images could still prove to be within the goal.
    changed: float
    # Each body alone, with its best head.
    singles: list[Plan]


def search(
    bodies: Sequence[TimedBody], main: Outputs, images: int, goal: Goal, use_half: bool = False
) -> SearchResult:
    half = images // 2
    first = min(half, max(_FIRST_LOOK.start, min(images // 4, _FIRST_LOOK.stop)))
    found = _look(bodies, main, half if use_half else first, images, goal)
    if len(found.targets) == half or not found.plans[0].learns:
        return found
    kept = dict.fromkeys(item.timed for plan in found.plans[:_SHORTLIST] for item in plan.branches)
    second = _look(list(kept), main, half, images, goal)
    dropped = [plan for plan in found.singles if plan.branches[0].timed not in kept]
    return SearchResult(second.plans, second.targets, second.changed, second.singles + dropped)


def _look(
    bodies: Sequence[TimedBody], main: Outputs, used: int, images: int, goal: Goal
) -> SearchResult:
    log.info("Comparing %d branches on %d images", len(bodies), used)
    targets = Targets.of(main(used), main(used))
    candidates = [best_candidate(body, targets) for body in track(bodies, "Fitting heads")]
    # With too few images for a proof, the plan is still chosen for about the goal.
    changed = provable_share(images - used, goal.bound, goal.confidence) or goal.bound / 2
    plans = rank_plans(candidates, targets.classes, changed)
    return SearchResult(plans, targets, changed, [p for p in plans if len(p.branches) == 1])
