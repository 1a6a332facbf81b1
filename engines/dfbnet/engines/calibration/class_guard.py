"""Keeps a rare class from paying for the whole bound.

A class with 2% of the traffic can lose every answer within a bound of 2%. Where the sample shows
one to collapse, the guard sends the images that may belong to it to the full model. It proves
nothing of that class.

The guard is chosen after the proof and on the proof's images, and the certificate still holds.
Under any guard, an image either gets the very answer that it had without one, or the full model's,
which loses nothing. So the proof of the unguarded thresholds covers every guard at once. That needs
a closed gate to stay closed, or a later exit could turn a right answer into a wrong one. It also
needs the full model to be the judge. By labels, an exit may be right where the full model is wrong,
so a bound on accuracy gets no guard, and takes the fastest proved thresholds that collapse nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dfbnet.engines.budget.rule import WIDEST_OPENING
from dfbnet.engines.bundle.task_spec import GuardedClass, GuardSpec
from dfbnet.engines.evaluation.class_losses import COLLAPSE, ClassLoss, ClassLosses, collapses
from dfbnet.engines.runtime.task import LEAST_THRESHOLD, Floats
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at

# A full error budget lets an exit take this many times its certified risk, 1 - threshold.
_MOST_RISK = math.ceil(100 * WIDEST_OPENING) / 100
# Under a very loose bound every class loses much, so a collapse is also this many times the bound.
_TIMES_THE_BOUND = 1.5
# A cut lies this far under the score that set it, which another back end rounds differently.
_ROOM = 0.9


@dataclass(frozen=True)
class GuardedThresholds:
    # Those that passed the proof, and those to serve, at which a closed gate lets no image leave.
    proved: Thresholds
    thresholds: Thresholds
    guard: GuardSpec | None
    losses: ClassLosses
    # The classes for whose sake faster thresholds were passed over.
    held_back: Sequence[int] = ()

    def worst_classes(self, labels: Sequence[str]) -> tuple[ClassLoss, ...]:
        return self.losses.worst(self.proved, labels, self.guard, self.held_back)


class ClassGuard(ClassLosses):
    def collapsing(self, thresholds: Sequence[float], share: float = COLLAPSE) -> list[int]:
        if self._record.risk == "tag_mismatch":
            # Whoever asks for this has so many tags that some are always lost.
            return []
        return list(np.flatnonzero(collapses(self.lost(thresholds), self.answers, share)).tolist())

    def choose(self, fastest_first: Sequence[Thresholds], bound: float) -> GuardedThresholds:
        """Among thresholds that were proved together."""
        fastest, exits = fastest_first[0], self._record.exits
        share = max(COLLAPSE, _TIMES_THE_BOUND * bound)
        if self._record.risk == "accuracy_loss":
            safe = (item for item in fastest_first if not self.collapsing(item, share))
            chosen = next(safe, leaving_at(exits - 1, exits))
            return GuardedThresholds(chosen, chosen, None, self, self.collapsing(fastest, share))
        assert fastest[-1] == 0, "fusion would stand in for the full model"
        if not (guard := self._guard_for(fastest, share)):
            return GuardedThresholds(fastest, fastest, None, self)
        served = (*(max(item, LEAST_THRESHOLD) for item in fastest[:-1]), 0.0)
        return GuardedThresholds(fastest, served, guard, self)

    def _guard_for(self, certified: Thresholds, share: float) -> GuardSpec | None:
        laxest = [round(max(0.0, 1 - _MOST_RISK * (1 - item)), 9) for item in certified[:-1]]
        classes = {*self.collapsing(certified, share), *self.collapsing([*laxest, 0], share)}
        if not classes:
            return None
        scores = np.fmin.reduce(self._missed_scores(laxest))
        cuts = (
            GuardedClass(class_id=n, cut=_cut(scores[self._classes == n], share / 2))
            for n in sorted(classes)
        )
        # An image that the last early exit passes on has only the full model ahead in any case.
        return GuardSpec(classes=tuple(cuts), floors=(*laxest[:-1], 0))


def _cut(scores: Floats, left_to_lose: float) -> float:
    """At which a class is expected to lose this share of its answers on new images.

    `scores` has one for each of its n answers: NaN, or that of an exit that would lose it.
    A new image of the class is as likely to take any place among them. So it is lost under the
    r-th lowest with a chance of r / (n + 1). Too few answers for r = 1 get a cut under the lowest.
    """
    rank, rising = left_to_lose * (len(scores) + 1), np.sort(scores[~np.isnan(scores)])
    score = rising[min(max(math.floor(rank), 1), len(rising)) - 1]
    return float(f"{_ROOM * min(rank, 1) * score:.2g}")
