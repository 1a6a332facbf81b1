"""Cheap copies of the model itself: in int8, and at lower resolutions.

What a small network leaves is mostly the images on which the model is in doubt. No other network
can foresee those answers, but a copy shares the doubt.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial

from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.export.optimizer.candidates.adapting import at_size, smaller, split_off_head
from dfbnet.export.optimizer.candidates.kind import Body, Context, Kind, PricedBody
from dfbnet.models.tracing.interpreter import Interpreter

log = logging.getLogger(__name__)

# Of the model's own size. All but the first only stand in for a small network, as a first exit.
_RESOLUTIONS = (5 / 7, 4 / 7, 3 / 7)


class Copies(Kind):
    def frozen_bodies(self) -> Iterator[PricedBody]:
        context, teacher = self.context, self.context.teacher
        if context.offers_int8:
            parts = split_off_head(teacher, teacher.network)
            whole = Body("the model", *parts, is_the_whole_model=True)
            yield from context.price_if_it_runs(whole.in_int8())
        shares = _RESOLUTIONS[:1] if context.small_networks else _RESOLUTIONS
        sizes = (smaller(teacher.preprocessing.cut, share) for share in shares)
        for height, size in {size[0]: size for size in sizes}.items():
            make = partial(at_size, teacher, teacher.model, size)
            yield from priced_copies(context, f"at {height} pixels", make)


def priced_copies(
    context: Context, how: str, make: Callable[[], Interpreter]
) -> Iterator[PricedBody]:
    """With and without int8, which on a card may be the slower. None if the model cannot be so."""
    teacher = context.teacher
    try:
        copy = teacher.with_logits(make())
    except (DfbnetError, AssertionError) as error:
        log.debug("No copy %s: %s", how, first_line(error))
        return
    copy.share_weights_with(teacher.network)
    body = Body(f"the model {how}", *split_off_head(teacher, copy))
    yield from context.price_if_it_runs(body, *[body.in_int8()] * context.offers_int8)
