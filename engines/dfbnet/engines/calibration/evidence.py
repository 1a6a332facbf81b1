"""Images as evidence. Their groups are independent of each other; the images in one are not."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dfbnet.engines.runtime.task import Classes, Floats, Mask

# This many groups may be an image that recurs, such as a placeholder. At their full
# weight they would drown all other evidence, so they weigh as much as the next largest.
_OUTLIERS = 2


@dataclass(frozen=True)
class Evidence:
    # The images' indices, with a group's images together and the groups in random order.
    images: Classes
    # The group of each of those images, from 0.
    groups: Classes

    @classmethod
    def of(cls, groups: Classes, chosen: Classes) -> Self:
        """The `chosen` groups, in that order. `groups` has each image's group."""
        place = np.full(groups.max(initial=0) + 1, -1)
        place[chosen] = np.arange(len(chosen))
        images = np.argsort(place[groups], kind="stable")
        images = images[place[groups[images]] >= 0]
        return cls(images, place[groups[images]])

    @classmethod
    def independent(cls, images: Classes) -> Self:
        return cls(images, np.arange(len(images)))

    def __len__(self) -> int:
        return int(self.groups.max(initial=-1)) + 1

    @property
    def one_of_each(self) -> Classes:
        """The middle image of each group."""
        sizes = np.bincount(self.groups)
        images: Classes = self.images[sizes.cumsum() - (sizes + 1) // 2]
        return images

    def among(self, mask: Mask) -> Self:
        """Only the images in `mask`, which has an entry for every scored image."""
        kept = mask[self.images]
        groups = np.unique(self.groups[kept], return_inverse=True)[1]
        return replace(self, images=self.images[kept], groups=groups)

    def by_group(self, losses: Floats | Mask) -> tuple[Floats, Floats]:
        """Each group's mean loss, and its weight: a bound is on a share of images."""
        sizes = np.bincount(self.groups).astype(float)
        most = np.sort(sizes)[-_OUTLIERS - 1 :].min(initial=np.inf)
        return np.bincount(self.groups, losses[self.images]) / sizes, np.minimum(sizes, most)
