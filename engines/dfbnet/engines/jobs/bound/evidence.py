"""What a job's audits show about the rows that they did not reach.

This is the martingale of `budget/rule.py`, with a stake lam that a revisit can add to. Each time
that a changed row could be audited, with a chance pi, it multiplies the martingale by

    exp(lam)                          if it is missed
    exp(-lam * charge(pi, lam))       if it is audited, and so fixed

which is 1 on average. Only the draws are random, and each pi and lam may follow from whatever was
found before. By Ville's inequality, after any number of rounds,

    sum of s over the changed rows that are left <= log(1 / risk) + sum of (lam * charge - s) over
                                                    those that were found

where s is the sum of the stakes at which a row was missed. The bound is the most rows that fit.

Every stake is level * the job's stake. The job's stake is the least that any row was audited for.
It follows from the number of files alone, so it may be settled last.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from dfbnet.engines.budget.rule import charge
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.jobs.bound.rounds import DOUBTS, Draw, RevisitRound, Rounds, doubt_of, top_level
from dfbnet.engines.jobs.outcomes import StoredAnswer, StoredAudit
from dfbnet.engines.runtime.task import Floats

# Chances are rounded down to such steps, which only adds to a charge, so that few must be kept.
_STEPS_TO_DOUBLE = 256


class JobEvidence:
    """Each of its arrays has the changed answers first, and then each flag's losses."""

    def __init__(
        self,
        promise: Promise,
        flags: Sequence[int],
        exits: int,
        rounds: Sequence[RevisitRound],
        answers: Iterable[tuple[int, StoredAnswer]],
        staked_rounds: int | None = None,
    ) -> None:
        """`flags` are the flagged classes. Nothing is staked after the first `staked_rounds`."""
        self.promise, self._flags, self._rounds = promise, flags, Rounds(rounds)
        self._staked_rounds = len(rounds) if staked_rounds is None else staked_rounds
        self.rows, self.last = 0, max((item.last for item in rounds), default=0)
        self.kept = [0] * len(flags)
        # The rows that no audit has reached, by level and doubt.
        self.unchecked = Counter[tuple[float, int]]()
        # The rows that a round drew, and whose files could not be read again.
        self.unread = Counter[Draw]()
        # The losses that were found, by their draw, and whether it vouches for the file.
        self._found = defaultdict[tuple[Draw, bool], Floats](lambda: np.zeros(1 + len(flags)))
        # By doubt: an estimate of the losses that are left, and its variance.
        self.estimate, self.variance = np.zeros((2, 1 + len(flags), DOUBTS))
        least = self._count(answers, exits)
        self.stake = min(least, promise.stake_for(self.rows), *(item.stake for item in rounds))

    @property
    def allowed(self) -> Floats:
        of_flags = np.multiply(self.kept, self.promise.lost_per_kept)
        return np.array([self.promise.goal.bound * self.rows, *of_flags])

    @cached_property
    def charges(self) -> Floats:
        """The right side of the inequality, less log(1 / risk). An unread row is at its worst."""
        worst = sum(max(0, self._charge(draw)) * count for draw, count in self.unread.items())
        total = np.full(1 + len(self._flags), float(worst))
        for (draw, is_same_file), losses in self._found.items():
            own = self._charge(draw)
            total += losses * (own if is_same_file else max(0, own))
        return total

    @property
    def unread_by_stake(self) -> Counter[float]:
        counts = Counter[float]()
        for draw, count in self.unread.items():
            counts[max(0, -self._charge(draw))] += count
        return counts

    @cached_property
    def most(self) -> Floats:
        """The upper bounds on the losses. They hold jointly, with the promise's confidence."""
        counts = self.unread_by_stake
        for (level, _), count in self.unchecked.items():
            counts[self.stake * level] += count
        return np.array([_most_rows(counts, self.promise.evidence + own) for own in self.charges])

    @property
    def is_enough(self) -> bool:
        return bool((self.most <= self.allowed).all())

    def _count(self, answers: Iterable[tuple[int, StoredAnswer]], exits: int) -> float:
        """Returns the least stake of any row."""
        flags, stake, number, rows = self._flags, math.inf, 0, 0
        # Most rows are of this kind, which is counted quickly: no round or audit has met them.
        last, plain = self.last, [[0] * DOUBTS, [0] * DOUBTS]
        for number, answer in answers:
            rows += 1
            if 0 < answer.stake < stake:
                stake = answer.stake
            for tag in answer.tags:
                if tag in flags:
                    self.kept[flags.index(tag)] += 1
            if answer.audit or number <= last or answer.doubt is None:
                if doubt := doubt_of(answer, exits):
                    self._add(number, answer, doubt)
            else:
                plain[answer.stake > 0][answer.doubt] += 1
        level = top_level(self._rounds.all) * (self._staked_rounds == len(self._rounds.all))
        for own, counts in zip((0, level), plain, strict=True):
            self.unchecked.update({(own, at): n for at, n in enumerate(counts) if at and n})
        self.rows, self.last = rows, max(last, number)
        return stake

    def _add(self, number: int, answer: StoredAnswer, doubt: int) -> None:
        rounds, audit = self._rounds, answer.audit
        if audit and audit.replaced and not audit.loss:
            return
        is_staked = answer.stake > 0 and rounds.before(number) <= self._staked_rounds
        path = rounds.path(number, doubt, answer.stake > 0)
        if not (audit and audit.replaced):
            if path.draws and (draw := rounds.draw(number, path)):
                self.unread[self._as_staked(draw, number, is_staked)] += 1
            else:
                self.unchecked[self._level(path.level, number, is_staked), doubt] += 1
        else:
            if draw := rounds.draw(number, path) if audit.is_revisit else None:
                draw = self._as_staked(draw, number, is_staked)
            else:
                steps = math.floor(_STEPS_TO_DOUBLE * math.log2(answer.chance))
                draw = Draw(-1, 2 ** (steps / _STEPS_TO_DOUBLE), 0, path.first_level * is_staked)
            self._found[draw, audit.is_same_file] += (losses := self._losses(audit))
            missed = path.missed * (1 - answer.chance)
            unseen = losses * missed / (1 - missed)
            self.estimate[:, doubt] += unseen
            self.variance[:, doubt] += unseen**2

    def _level(self, level: float, number: int, is_staked: bool) -> float:
        """A row's level at the time when the staking stopped."""
        rounds = self._rounds
        if self._staked_rounds == len(rounds.all):
            return level
        first = rounds.path(number, 0, is_staked).first_level
        later = rounds.all[rounds.before(number) : self._staked_rounds]
        return min(level, max([first, *(item.level for item in later)]))

    def _as_staked(self, draw: Draw, number: int, is_staked: bool) -> Draw:
        if draw.round < self._staked_rounds:
            return draw
        return draw._replace(level=self._level(draw.level, number, is_staked), added=0)

    def _losses(self, audit: StoredAudit) -> Floats:
        losses = np.zeros(1 + len(self._flags))
        losses[0] = audit.loss
        losses[1:][audit.lost_flags] = 1
        # It was counted as kept, and so earned this much.
        losses[1:][audit.false_flags] = self.promise.lost_per_kept
        return losses

    def _charge(self, draw: Draw) -> float:
        return net_charge(draw.chance, self.stake * draw.added, self.stake * draw.level)


def net_charge(chance: float, stake: float, earlier_stakes: float) -> float:
    """What a change adds to the right side of the inequality, if this audit finds it."""
    return (stake * charge(chance, stake) if stake and chance < 1 else 0) - earlier_stakes


def _most_rows(counts: Mapping[float, int], total: float) -> float:
    """The most rows whose stakes sum to at most `total`. `counts` has the rows by stake."""
    rows, total = 0.0, max(0, total)
    for stake, count in sorted(counts.items()):
        if stake * count > total:
            return rows + total / stake
        rows, total = rows + count, total - stake * count
    return rows
