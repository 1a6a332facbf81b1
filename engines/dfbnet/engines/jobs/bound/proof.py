"""Revisits files, round after round, until the bound is proved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from dfbnet.engines.jobs.bound.evidence import JobEvidence
from dfbnet.engines.jobs.bound.next_round import next_round
from dfbnet.engines.jobs.bound.pacer import Pace
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.jobs.bound.rounds import RevisitRound, Rounds, top_level
from dfbnet.engines.jobs.outcomes import StoredAnswer


class RoundHistory(Struct):
    rounds: list[RevisitRound] = []
    # How many of the rounds were for earlier outputs.
    settled: int = 0


class JobRows(Protocol):
    """A job's journal and labeller, or stored scores."""

    def answers(self) -> Iterable[tuple[int, StoredAnswer]]:
        """Each row's number and answer, in ascending order."""

    def revisit(self, rounds: Rounds) -> None:
        """Gives the full model each row that the rounds draw, and whose file can be read."""

    def save(self) -> None:
        """Stores the `RoundHistory`."""


@dataclass(frozen=True)
class JobProof:
    promise: Promise
    # The flagged classes.
    flags: Sequence[int]
    exits: int
    history: RoundHistory
    rows: JobRows

    def pace(self) -> Pace:
        return Pace.of(self._evidence(), top_level(self.history.rounds))

    def complete(self) -> JobEvidence:
        """If the evidence is not enough, the unchecked rows are unreadable, and must be dropped."""
        history, rounds = self.history, self.history.rounds
        began, has_taken_all = history.settled, False
        while True:
            if rounds and not rounds[-1].is_done:
                self.rows.revisit(Rounds(rounds))
                rounds[-1].is_done, has_taken_all = True, rounds[-1].takes_all
                self.rows.save()
            evidence = self._evidence()
            # Files may have been added since a round that was interrupted.
            if evidence.is_enough or (has_taken_all and not evidence.unchecked):
                break
            rounds.append(next_round(evidence, len(rounds) - began))
            self.rows.save()
        history.settled = len(rounds)
        # Rows that could not be read count at their worst, which may undo what was known before.
        staked_rounds = len(rounds)
        while staked_rounds and not evidence.is_enough:
            evidence = self._evidence(staked_rounds := staked_rounds - 1)
        return evidence

    def _evidence(self, staked_rounds: int | None = None) -> JobEvidence:
        rounds, answers = self.history.rounds, self.rows.answers()
        return JobEvidence(self.promise, self.flags, self.exits, rounds, answers, staked_rounds)
