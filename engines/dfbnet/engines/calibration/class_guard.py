"""Keeps a rare class from paying for the whole bound.

A class with 2% of the traffic can lose every answer within a bound of 2%. Where the sample shows
one to collapse, the guard sends the images that may belong to it to the full model. It proves
nothing about that class.

The guard is chosen after the proof and on the proof's images, and the certificate still holds.
Under any guard, an image either gets the same answer that it had without one, or the full model's,
which loses nothing. So the proof of the unguarded thresholds covers every guard at once. That needs
a closed gate to stay closed, or a later exit could turn a right answer into a wrong one. It also
needs the full model as the reference. By labels, an exit may be right where the full model is
wrong, so a bound on accuracy gets no guard. It takes the fastest proved thresholds that collapse
no class.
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
# A cut is this share of the score that set it, since another back end rounds differently.
_CUT_MARGIN = 0.9


@dataclass(frozen=True)
class GuardedThresholds:
    # The thresholds that passed the proof, and those to serve, which a closed gate never passes.
    proved: Thresholds
    thresholds: Thresholds
    guard: GuardSpec | None
    losses: ClassLosses
    # The classes that faster thresholds would have collapsed.
    held_back: Sequence[int] = ()

    def worst_classes(self, labels: Sequence[str]) -> tuple[ClassLoss, ...]:
        return self.losses.worst(self.proved, labels, self.guard, self.held_back)


class ClassGuard(ClassLosses):
    def collapsing(self, thresholds: Sequence[float], share: float = COLLAPSE) -> list[int]:
        if self._exit_answers.risk == "tag_mismatch":
            # This risk is for models with so many tags that some are always lost.
            return []
        return list(np.flatnonzero(collapses(self.lost(thresholds), self.answers, share)).tolist())

    def choose(self, fastest_first: Sequence[Thresholds], bound: float) -> GuardedThresholds:
        """Picks from thresholds that one proof covers, and adds a guard if a class collapses."""
        fastest, exits = fastest_first[0], self._exit_answers.exits
        share = max(COLLAPSE, _TIMES_THE_BOUND * bound)
        if self._exit_answers.risk == "accuracy_loss":
            safe = (item for item in fastest_first if not self.collapsing(item, share))
            chosen = next(safe, leaving_at(exits - 1, exits))
            return GuardedThresholds(chosen, chosen, None, self, self.collapsing(fastest, share))
        assert fastest[-1] == 0, "fusion would stand in for the full model"
        if not (guard := self._guard_for(fastest, share)):
            return GuardedThresholds(fastest, fastest, None, self)
        served = (*(max(item, LEAST_THRESHOLD) for item in fastest[:-1]), 0.0)
        return GuardedThresholds(fastest, served, guard, self)

    def _guard_for(self, certified: Thresholds, share: float) -> GuardSpec | None:
        permissive = [round(max(0.0, 1 - _MOST_RISK * (1 - item)), 9) for item in certified[:-1]]
        classes = {*self.collapsing(certified, share), *self.collapsing([*permissive, 0], share)}
        if not classes:
            return None
        scores = np.fmin.reduce(self._missed_scores(permissive))
        cuts = (
            GuardedClass(class_id=n, cut=_cut(scores[self._classes == n], share / 2))
            for n in sorted(classes)
        )
        # An image that the last early exit passes on has only the full model ahead in any case.
        return GuardSpec(classes=tuple(cuts), floors=(*permissive[:-1], 0))


def _cut(scores: Floats, left_to_lose: float) -> float:
    """The cut at which a class is expected to lose this share of its answers on new images.

    `scores` has an entry for each of the class's n answers: its score at an exit that would lose
    it, or NaN. By exchangeability, a new image falls below the r-th lowest with probability
    r / (n + 1). If n is too small for r = 1, the cut is below the lowest score.
    """
    rank, ascending = left_to_lose * (len(scores) + 1), np.sort(scores[~np.isnan(scores)])
    score = ascending[min(max(math.floor(rank), 1), len(ascending)) - 1]
    return float(f"{_CUT_MARGIN * min(rank, 1) * score:.2g}")
