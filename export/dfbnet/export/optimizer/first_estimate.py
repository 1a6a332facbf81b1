"""Tells the user early whether the search is worth the wait, from the first few hundred images."""

import logging
from collections.abc import Iterable, Iterator

from dfbnet.engines.bundle.goal import Goal
from dfbnet.export.optimizer.candidates.heads import with_best_head
from dfbnet.export.optimizer.candidates.kind import TOO_EXPENSIVE, Context, PricedBody
from dfbnet.export.optimizer.comparison import FIRST_ROUND, changes_allowed
from dfbnet.export.optimizer.plan import Plan
from dfbnet.export.optimizer.scores import finite, scorable
from dfbnet.export.optimizer.targets import Targets

log = logging.getLogger(__name__)

# A head that learns from k times the images makes fewer confident mistakes. The estimate allows
# for that with a bound of k ** _GROWTH times the real one.
_GROWTH, _MOST_LENIENCE = 0.8, 3
_WORTH_SAYING = 1.05


def with_estimates(
    bodies: Iterable[PricedBody], context: Context, goal: Goal
) -> Iterator[PricedBody]:
    """Passes each body on as it is built, and logs the speed-up whenever one raises it.

    The first round reads the same images, so their scores are not wasted.
    """
    share, logits, best = context.share, context.scorer.logits, None
    budget = changes_allowed(len(context.sample) - share.images, goal)
    for body in bodies:
        yield body
        if body.cost >= TOO_EXPENSIVE:
            continue
        images = scorable(logits, min(share.images, FIRST_ROUND.start))
        if finite(body.outputs, images) != images:
            continue
        new = with_best_head(body, targets := Targets.of(share.task, logits, images))
        options = [[new], [*best.branches, new]] if best else [[new]]
        is_fitted = any(item.is_fitted for item in options[-1])
        lenience = min(_MOST_LENIENCE, (share.images / len(images)) ** _GROWTH) if is_fitted else 1
        plans = (Plan.of(item, targets, lenience * budget) for item in options)
        plan = max(plans, key=lambda item: item.merit)
        if not best or plan.merit > _WORTH_SAYING * best.merit:
            log.info(
                "%s: about %.1fx, from %d images. Expect more if there are many classes",
                *("Estimate" if best else "First estimate", max(1, plan.speedup), len(images)),
            )
            best = plan
