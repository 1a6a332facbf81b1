"""Each revisit is a round, which says which rows get the full model's answer.

A round is stored before it begins, with its seed, so a job that is killed draws the same rows.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dfbnet.engines.images.digests import digest
from dfbnet.engines.jobs.bound.promise import chance_for
from dfbnet.engines.jobs.outcomes import StoredAnswer

# A row's doubt is its risk, 1 - gate, in steps of equal ratio. 0 is the full model's own answer.
_LEAST_RISK, _STEPS_TO_TENFOLD = 1e-4, 8
DOUBTS = 2 + 4 * _STEPS_TO_TENFOLD
RISKS = np.minimum(1, _LEAST_RISK * 10 ** ((np.arange(DOUBTS) - 0.5) / _STEPS_TO_TENFOLD))


def doubt_at(gate: float) -> int:
    return 1 + int(_STEPS_TO_TENFOLD * math.log10(max(1, (1 - gate) / _LEAST_RISK)))


def doubt_of(answer: StoredAnswer, exits: int) -> int:
    """Release 5f0f3d1 stored no gate, and decoded every file on the CPU."""
    if answer.doubt is not None:
        return answer.doubt
    return 0 if answer.exit == exits and not answer.fused else doubt_at(answer.probabilities[0])


def is_unchecked(answer: StoredAnswer, exits: int) -> bool:
    """Whether the answer may differ from the full model's."""
    return not (answer.audit and answer.audit.replaced) and doubt_of(answer, exits) > 0


class RevisitRound(Struct):
    # It draws from the rows up to this number in the journal.
    last: int
    seed: int
    # The job's stake at the time, and the multiple of it that each row then has in all.
    stake: float
    level: float
    # Every row with at least this doubt is drawn.
    cut: int
    is_done: bool = False

    @property
    def takes_all(self) -> bool:
        return self.cut <= 1

    def chance(self, level: float, doubt: int) -> float:
        return 1 if doubt >= self.cut else chance_for(self.stake * max(0, self.level - level))


class Draw(NamedTuple):
    round: int
    chance: float
    # The row's level until then, and what this round adds.
    level: float
    added: float


class Path(NamedTuple):
    """What the rounds do to rows that have the same doubt and were labelled at the same stage."""

    # The level in the first pass, and at the end if no round draws the row.
    first_level: float
    level: float
    draws: tuple[Draw, ...]
    # The chance that no round draws it.
    missed: float


def top_level(rounds: Sequence[RevisitRound]) -> float:
    """The level of a first pass after these rounds, so its rows are audited as well as the rest."""
    return max([1, *(item.level for item in rounds)])


class Rounds:
    def __init__(self, rounds: Sequence[RevisitRound]) -> None:
        self.all = rounds = list(rounds)
        self._lasts = [item.last for item in rounds]
        self._path = cache(partial(_path, rounds))

    def before(self, number: int) -> int:
        """How many rounds were over when this row was labelled."""
        return bisect_left(self._lasts, number)

    def path(self, number: int, doubt: int, has_stake: bool) -> Path:
        return self._path(self.before(number), doubt, has_stake)

    def draw(self, number: int, path: Path) -> Draw | None:
        """The draw of the first round that takes this row."""
        for draw in path.draws:
            if draw.chance == 1 or _uniform(self.all[draw.round].seed, number) < draw.chance:
                return draw
        return None

    def wants(self, number: int, answer: StoredAnswer, exits: int) -> bool:
        if not is_unchecked(answer, exits):
            return False
        path = self.path(number, doubt_of(answer, exits), answer.stake > 0)
        return self.draw(number, path) is not None


def _path(rounds: Sequence[RevisitRound], before: int, doubt: int, has_stake: bool) -> Path:
    level = first_level = top_level(rounds[:before]) if has_stake else 0
    draws, missed = [], 1.0
    for index, item in enumerate(rounds[before:], before):
        if chance := item.chance(level, doubt):
            draws.append(Draw(index, chance, level, max(0, item.level - level)))
        level, missed = max(level, item.level), missed * (1 - chance)
    return Path(first_level, level, tuple(draws), missed)


def _uniform(seed: int, number: int) -> float:
    return digest(b"%d %d" % (seed, number)) / 2**64 % 1
