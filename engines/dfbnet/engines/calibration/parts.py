"""Dividing a sample between ordering the candidates and testing them, when it has repeats.

A repeated image may be real traffic, where it counts each time, or a folder that was copied twice,
where it counts once. Nothing tells the two apart, so a candidate must pass both ways.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.runtime.task import Classes

_SEED = 0
# One image in this many orders the candidates.
ORDERING = 5


@dataclass(frozen=True)
class Parts:
    """Each holds numbers of images."""

    ordering: Classes
    # The other images, once each.
    distinct: Classes
    # All that was drawn after the last of `ordering`: repeats too, and of any image.
    with_repeats: Classes

    @classmethod
    def after(cls, drawn: Classes, used: int, usable: NDArray[np.bool_] | None = None) -> Self:
        """`drawn` is in random order, and its first `used` different images do the ordering."""
        firsts = np.sort(np.unique(drawn, return_index=True)[1])
        firsts = firsts if usable is None else firsts[usable[drawn[firsts]]]
        rest = firsts[used - 1] + 1 if used else 0
        return cls(drawn[firsts[:used]], drawn[firsts[used:]], drawn[rest:])

    @classmethod
    def at_random(cls, originals: Classes, trained_on: NDArray[np.bool_] | None = None) -> Self:
        """`originals` has, for each file, the number of the first with the same image."""
        is_first = originals == np.arange(len(originals))
        usable = np.ones(len(originals), bool) if trained_on is None else ~trained_on
        # Training took one copy of an image. Any others are still traffic.
        drawn = np.random.default_rng(_SEED).permutation(originals[usable | ~is_first])
        return cls.after(drawn, int((usable & is_first).sum()) // ORDERING, usable)

    @property
    def tests(self) -> tuple[Classes, ...]:
        has_repeats = len(self.with_repeats) > len(self.distinct)
        return (self.distinct, self.with_repeats) if has_repeats else (self.distinct,)
