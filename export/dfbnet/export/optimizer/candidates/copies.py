"""Cheap copies of the model itself: in int8, and at lower resolutions.

What a small network leaves is mostly the images on which the model is in doubt. No other network
can predict those answers, but a copy shares the doubt.
"""

import logging
from collections.abc import Iterator

from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.export.optimizer.candidates.adapting import at_size, smaller, split_off_head
from dfbnet.export.optimizer.candidates.kind import TOO_EXPENSIVE, Body, Kind, PricedBody
from dfbnet.models.tracing.interpreter import onnx_calls

log = logging.getLogger(__name__)

# As shares of the model's input size. All but the first are tried only without small networks.
_RESOLUTIONS = (5 / 7, 4 / 7, 3 / 7)


class Copies(Kind):
    def frozen_bodies(self) -> Iterator[PricedBody]:
        context, teacher, int8_pays = self.context, self.context.teacher, False
        # A quantised model has nothing to gain, and the quantiser takes at most 2 GB.
        graphs = (item.graph() for item in onnx_calls(teacher.network))
        if context.offers_int8 and not any(g.is_quantised or g.weights is not None for g in graphs):
            for priced in context.price_if_it_runs(self.whole().in_int8()):
                # On a GPU, int8 may be the slower.
                int8_pays = priced.cost < TOO_EXPENSIVE
                yield priced
        for size in list(self.sizes().values())[: 1 if context.small_networks else None]:
            if body := self.at(size):
                yield from context.price_if_it_runs(body.in_int8() if int8_pays else body)

    def sizes(self) -> dict[int, tuple[int, int]]:
        """By height."""
        sizes = (smaller(self.context.teacher.preprocessing.cut, share) for share in _RESOLUTIONS)
        return {size[0]: size for size in sizes}

    def whole(self) -> Body:
        teacher = self.context.teacher
        return Body("the model", *split_off_head(teacher, teacher.network), is_the_whole_model=True)

    def at(self, size: tuple[int, int]) -> Body | None:
        teacher = self.context.teacher
        try:
            copy = teacher.with_logits(at_size(teacher, teacher.model, size))
        except (DfbnetError, AssertionError) as error:
            log.debug("No copy at %d pixels: %s", size[0], first_line(error))
            return None
        copy.share_weights_with(teacher.network)
        return Body(f"the model at {size[0]} pixels", *split_off_head(teacher, copy), size=size[0])
