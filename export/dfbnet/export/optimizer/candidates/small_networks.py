"""Small pretrained networks, which fork at the pixels, each at the sizes that may pay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer.candidates.adapting import at_size, split_off_head
from dfbnet.export.optimizer.candidates.kind import TOO_EXPENSIVE, Body, Kind, PricedBody
from dfbnet.export.optimizer.candidates.ladder import SmallNetwork
from dfbnet.export.optimizer.candidates.pooled_layers import with_pooled_layers
from dfbnet.models.loaders.pretrained import Pretrained

# Under these shares of the full model's time, a body is not worth a lower resolution, or int8.
_SMALL_ENOUGH, _CHEAP_ENOUGH = 0.055, 0.1


class SmallNetworks(Kind):
    def frozen_bodies(self) -> Iterator[PricedBody]:
        for network in self.context.small_networks:
            yield from self._first_that_may_pay(network, network.sizes)

    def needs_many_images(self) -> bool:
        return self.context.has_many_images

    def _first_that_may_pay(
        self, network: SmallNetwork, sizes: Sequence[tuple[int, int]], int8_pays: bool = False
    ) -> Iterator[PricedBody]:
        """The largest size that is cheap enough. Its `cheaper` has the next size, and int8."""
        context = self.context
        for place, size in enumerate(sizes, start=1):
            if not (body := self.at(network.pretrained, size)):
                return
            priced = [context.price(body)]
            if int8_pays or (
                context.offers_int8 and TOO_EXPENSIVE <= priced[0].cost < 2 * TOO_EXPENSIVE
            ):
                priced += context.price_if_it_runs(body.in_int8())
            if (cheapest := min(priced, key=lambda item: item.cost)).cost < TOO_EXPENSIVE:
                yield replace(
                    cheapest, cheaper=partial(self._cheaper, cheapest, network, sizes[place:])
                )
                return

    def _cheaper(
        self, priced: PricedBody, network: SmallNetwork, sizes: Sequence[tuple[int, int]]
    ) -> Iterator[PricedBody]:
        if self.context.offers_int8 and not priced.body.int8 and priced.cost >= _CHEAP_ENOUGH:
            yield from self.context.price_if_it_runs(priced.body.in_int8())
        if priced.cost >= _SMALL_ENOUGH:
            yield from self._first_that_may_pay(network, sizes, priced.body.int8)

    def at(self, pretrained: Pretrained, size: tuple[int, int]) -> Body | None:
        teacher, name = self.context.teacher, pretrained.name
        try:
            network, own_head = split_off_head(teacher, at_size(teacher, pretrained, size))
        except DfbnetError:
            if size == pretrained.preprocessing.cut:
                raise
            return None
        if own_head is None:
            network = with_pooled_layers(network, teacher.example)
        description = f"{name} at {size[0]} pixels"
        return Body(description, network, own_head, small_network=name, size=size[0])
