"""A batch job on stored scores: the real pacer, evidence and rounds, with no file and no chain."""

import random
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from msgspec.structs import replace

from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.decoder_processes import GROUP
from dfbnet.engines.jobs.auditing import audit_of
from dfbnet.engines.jobs.bound.evidence import JobEvidence
from dfbnet.engines.jobs.bound.pacer import Pacer
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.jobs.bound.proof import JobProof, RoundHistory
from dfbnet.engines.jobs.bound.rounds import Rounds, doubt_at, is_unchecked
from dfbnet.engines.jobs.labeller import AUDIT_RATE
from dfbnet.engines.jobs.outcomes import StoredAnswer, StoredAudit
from dfbnet.engines.runtime.task import Classes, Floats, Scores, Task
from dfbnet.engines.runtime.thresholds import Thresholds

# Rows that are answered while an audit runs, as on a GPU.
_IN_FLIGHT = 256


class ScoredSet:
    """The images that a job's files are copies of."""

    def __init__(self, scores: Scores, task: Task, promise: Promise) -> None:
        self.scores, self.task, self.promise = scores, task, promise
        self.answers = ExitAnswers.from_scores(scores, task)
        self.gates: list[list[float]] = self.answers.confidences[:-1].T.tolist()
        self.losses = task.losses(
            self.answers.decisions, self.answers.full_answers, promise.goal.risk
        )
        self.tags = [task.tags(own) for own in scores[-1]]
        self.flags = [task.flags_of(own) for own in scores[-1]]
        self.audit = cache(self._audit)

    def _audit(self, image: int, exit_index: int) -> StoredAudit:
        early, full = self.scores[exit_index, image], self.scores[-1, image]
        audit = audit_of(self.task, self.promise.goal.risk, self.task.early_answer(early), full, 1)
        return replace(audit, replaced=exit_index + 1)


class ReplayedJob:
    def __init__(self, images: ScoredSet, base: Thresholds, lowest: Thresholds) -> None:
        self.images, self._thresholds, self.exits = images, (base, lowest), len(base)
        self.files: list[int] = []
        self.rows: list[StoredAnswer] = []
        # Those whose files are gone, by number.
        self.deleted: set[int] = set()
        self.history, self.read_again = RoundHistory(), 0
        flags = [flag.class_id for flag in images.task.spec.flags]
        self.proof = JobProof(images.promise, flags, self.exits, self.history, self)

    def run(self, files: Sequence[int]) -> JobEvidence:
        self.label(files)
        return self.proof.complete()

    def label(self, files: Sequence[int], expected: int | None = None) -> None:
        images, last = self.images, self.exits - 1
        pacer = Pacer(self.proof.pace(), *self._thresholds, AUDIT_RATE)
        pacer.expect(expected or len(self.rows) + len(files))
        budget, under_way = pacer.budget, deque[tuple[int, float, StoredAudit]]()
        for count, image in enumerate(files):
            if not count % GROUP:
                thresholds = budget.thresholds()
            while under_way and under_way[0][0] <= count:
                _, chance, audit = under_way.popleft()
                budget.settle(chance, audit.loss, audit.lost_flags)
            row = StoredAnswer(
                self.exits, False, [], [], images.tags[image], [], None, 0, pacer.stake
            )
            for index, gate in enumerate(images.gates[image]):
                if gate > thresholds[index]:
                    row.doubt, row.chance = doubt_at(gate), budget.audit_chance(index, gate)
                    if random.random() < row.chance:
                        row.audit = images.audit(image, index)
                        under_way.append((count + _IN_FLIGHT, row.chance, row.audit))
                    else:
                        row.exit, row.tags = index + 1, []
                    break
            budget.earn(images.flags[image] if row.exit > last else ())
            self.rows.append(row)
        self.files += files

    def label_outside_bound(self, files: Sequence[int], thresholds: Thresholds) -> None:
        taken, _ = self.images.answers.replay((*thresholds[:-1], 0))
        for image, index in zip(files, taken[files].tolist(), strict=True):
            row = StoredAnswer(index + 1, False, [], [], self.images.tags[image], [], None, 0)
            if row.exit < self.exits:
                row.tags, row.doubt = [], doubt_at(self.images.gates[image][index])
            self.rows.append(row)
        self.files += files

    def answers(self) -> Iterable[tuple[int, StoredAnswer]]:
        return enumerate(self.rows, 1)

    def revisit(self, rounds: Rounds) -> None:
        for (number, row), image in zip(self.answers(), self.files, strict=True):
            if number not in self.deleted and rounds.wants(number, row, self.exits):
                audit = self.images.audit(image, row.exit - 1)
                row.audit = replace(audit, ran_twice=True, is_revisit=True)
                row.exit, row.tags = self.exits, self.images.tags[image]
                self.read_again += 1

    def save(self) -> None:
        pass

    def outcomes(self) -> Classes:
        return np.array([row.exit - 1 for row in self.rows])

    def losses(self) -> Floats:
        """The output's true losses, in the order of the evidence's bounds."""
        left = np.array([is_unchecked(row, self.exits) for row in self.rows])
        places = self.outcomes()[left], np.array(self.files)[left]
        lost_flags = self.images.answers.lost_flags[places].sum(0)
        return np.array([self.images.losses[places].sum(), *lost_flags])

    def cost(self, by_exit: Floats) -> float:
        again = [row.audit.replaced - 1 for row in self.rows if row.audit and row.audit.ran_twice]
        return float(by_exit[self.outcomes()].sum() + by_exit[again].sum()) / len(self.rows)
