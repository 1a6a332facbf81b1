"""Dividing a sample between ordering the candidates and testing them, a group at a time.

A group of near-duplicates may be one event, which is one piece of evidence, or an image that
recurs, which counts each time, whichever part it fell in. Nothing tells the two apart, so a
candidate must pass both ways.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dfbnet.engines.calibration.evidence import Evidence
from dfbnet.engines.runtime.task import Classes, Mask

_SEED = 0
# One group in this many orders the candidates.
ORDERING = 5


@dataclass(frozen=True)
class Parts:
    ordering: Evidence
    # The test set: groups that influenced neither the exits nor the candidates.
    fresh: Evidence
    # The indices of the other groups' images, except the first of each.
    repeats: Classes

    @classmethod
    def of(cls, groups: Classes, ordering: Classes, fresh: Classes) -> Self:
        """`groups` has each image's group. The others list groups, in random order."""
        is_repeat = ~np.isin(groups, fresh)
        is_repeat[np.unique(groups, return_index=True)[1]] = False
        repeats = np.flatnonzero(is_repeat)
        return cls(Evidence.of(groups, ordering), Evidence.of(groups, fresh), repeats)

    @classmethod
    def at_random(cls, groups: Classes, trained_on: Mask | None = None) -> Self:
        """The split ignores a group's size, or the test set would get the small groups."""
        usable = np.setdiff1d(groups, [] if trained_on is None else groups[trained_on])
        shuffled = np.random.default_rng(_SEED).permutation(usable)
        return cls.of(groups, *np.split(shuffled, [len(usable) // ORDERING]))

    @property
    def images(self) -> int:
        return len(self.ordering.images) + len(self.fresh.images)

    @property
    def groups(self) -> int:
        return len(self.ordering) + len(self.fresh)

    @property
    def tests(self) -> tuple[Evidence, ...]:
        images = np.concatenate([self.fresh.images, self.repeats])
        if len(images) == len(self.fresh):
            return (self.fresh,)
        shuffled = np.random.default_rng(_SEED).permutation(images)
        return self.fresh, Evidence.independent(shuffled)
