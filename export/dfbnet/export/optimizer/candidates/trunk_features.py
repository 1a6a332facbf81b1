"""The model's own features, pooled at a fork.

They cost next to nothing, since the trunk must run anyway for an image that goes on.
"""

from collections.abc import Iterator
from dataclasses import replace

from dfbnet.export.optimizer.candidates.kind import Body, Kind, PricedBody
from dfbnet.export.optimizer.forks import Pooled


class TrunkFeatures(Kind):
    def frozen_bodies(self) -> Iterator[PricedBody]:
        # The model's own pass has given their outputs.
        for fork, outputs in self.context.scorer.pooled_features.items():
            description = f"the model's own features, {fork.work:.0%} of the way"
            body = Body(description, Pooled(fork.layout), fork=fork.steps)
            yield replace(self.context.price(body), outputs=outputs)
