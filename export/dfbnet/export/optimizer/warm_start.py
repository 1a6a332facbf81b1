"""After retraining: the earlier plan and its tuned bodies, with new heads and gates.

Nothing is searched for or trained, and the model scores only the images that the heads need.
"""

import logging
import math
from dataclasses import replace

from dfbnet.engines.bundle.goal import Goal
from dfbnet.export.optimizer.candidates.adapting import split_off_head
from dfbnet.export.optimizer.candidates.copies import Copies
from dfbnet.export.optimizer.candidates.heads import with_best_head
from dfbnet.export.optimizer.candidates.kind import Body, Context, PricedBody
from dfbnet.export.optimizer.candidates.small_networks import SmallNetworks
from dfbnet.export.optimizer.candidates.trunk_features import TrunkFeatures
from dfbnet.export.optimizer.comparison import changes_allowed, with_finite_outputs
from dfbnet.export.optimizer.earlier_exits import EarlierExit, EarlierExits
from dfbnet.export.optimizer.plan import WORTHWHILE, Plan
from dfbnet.export.optimizer.scores import finite
from dfbnet.export.optimizer.search import Search, skipped_images
from dfbnet.export.optimizer.targets import Targets

log = logging.getLogger(__name__)

# Heads gain little from more.
_MOST_IMAGES = 3000
_FEWEST_TO_JUDGE = 20
# Past this change in an exit's share of the work, the model is another size, and wants other exits.
_SAME_WORK = 0.2
# An exit no longer suits the model if it disagrees this many times as often, and this much more.
_WORSE_BY_FACTOR, _WORSE_BY_SHARE = 1.5, 0.1


def warm_start(context: Context, earlier: EarlierExits, goal: Goal) -> Search:
    """The result has no plan if a whole search is needed. It still says which images were read."""
    if goal.min_recall and earlier.seen_groups > context.share.images:
        return _given_up(0, "the proof needs the flagged images that they learnt from")
    bodies = [body for item in earlier.exits if (body := _rebuilt(context, item))]
    if len(bodies) < len(earlier.exits):
        return _given_up(0, "one of them cannot be built for this model, with these options")

    sample, logits = context.sample, context.scorer.logits
    used, tuned_on = max(context.share.images, earlier.seen_groups), {*earlier.tuned_on}
    trained = sample.groups_among(tuned_on) if tuned_on else set()
    # Those that a tuned body has not seen come last, as only they can judge it.
    wanted = sorted(range(used), key=lambda number: number not in trained)[-_MOST_IMAGES:]
    if len(scored := finite(logits, wanted)) <= len(wanted) / 2:
        return _given_up(used, "the model cannot score most of the images")
    kept, usable = with_finite_outputs(bodies, scored, goal)
    images = sorted(usable, key=lambda number: number not in trained)
    if kept != bodies or (judged := len({*images} - trained)) < _FEWEST_TO_JUDGE:
        return _given_up(used, "too few images can judge them")

    targets = Targets.of(context.share.task, logits, images)
    branches = [with_best_head(b, targets, judged if b.body.is_tuned else None) for b in bodies]
    branches = [
        replace(item, method="fine-tuned, with a new head") if item.priced.body.is_tuned else item
        for item in branches
    ]
    plan = Plan.of(branches, targets, budget := changes_allowed(len(sample) - used, goal))
    if plan.speedup < WORTHWHILE or any(
        new.disagreement > _WORSE_BY_FACTOR * old.origin.disagreement + _WORSE_BY_SHARE
        for new, old in zip(branches, earlier.exits, strict=True)
    ):
        return _given_up(used, "they do not suit this model")
    log.info("Starting from the earlier exits. Estimate: about %.1fx", plan.speedup)
    return Search(
        plan.unbiased(budget),
        [Plan.of([item], targets, budget) for item in branches],
        used,
        skipped_images(context, {*wanted} - {*images}),
        tuned_on=earlier.tuned_on,
        inherited=earlier.seen,
    )


def _given_up(used: int, reason: str) -> Search:
    log.info("The earlier exits cannot start the search: %s", reason)
    return Search(used=used)


def _rebuilt(context: Context, earlier: EarlierExit) -> PricedBody | None:
    if earlier.fork:
        # A branch that was trained on the old trunk's features does not fit the new one's.
        same = (b for b in TrunkFeatures(context).frozen_bodies() if b.body.fork == earlier.fork)
        return None if earlier.origin.is_tuned else next(same, None)
    if not (body := _from_the_pixels(context, earlier)) or earlier.int8 > context.offers_int8:
        return None
    if not math.isclose(sum(context.work_of(body)), earlier.origin.work, rel_tol=_SAME_WORK):
        return None
    return next(context.price_if_it_runs(body.in_int8() if earlier.int8 else body), None)


def _from_the_pixels(context: Context, earlier: EarlierExit) -> Body | None:
    origin, copies = earlier.origin, Copies(context)
    if origin.size is None:
        return copies.whole()
    if origin.small_network is None:
        size = copies.sizes().get(origin.size)
        return copies.at(size) if size else None
    offered = (
        SmallNetworks(context).at(network.pretrained, size)
        for network in context.small_networks
        for size in network.sizes
        if (network.pretrained.name, size[0]) == (origin.small_network, origin.size)
    )
    if not (body := next(offered, None)) or earlier.network is None:
        return body
    network, _ = split_off_head(context.teacher, earlier.network)
    return replace(body, network=network, own_head=None, is_tuned=True)
