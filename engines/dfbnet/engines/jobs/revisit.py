"""A revisit: reading files again, to replace their early answers with the full model's."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.jobs.auditing import audit_of
from dfbnet.engines.jobs.bound.rounds import Rounds, doubt_of
from dfbnet.engines.jobs.journal import Journal
from dfbnet.engines.jobs.outcomes import Assignment, Extent, Outcome, StoredAnswer
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.tasks import task_of

# Another device or decoder moves a probability by less. Another picture seldom does.
_SAME_PROBABILITY = 0.05


class Revisit:
    """A row whose file cannot be read stays as it is. Only shards with such rows are opened."""

    def __init__(
        self, journal: Journal, rounds: Rounds, metadata: ModelMetadata, risk: Risk
    ) -> None:
        self.files_done = self.errors = 0
        self.first_error: str | None = None
        self._journal, self._metadata = journal, metadata
        self._task, self._risk = task_of(metadata), risk
        self._wants = wants = partial(rounds.wants, exits=metadata.exits)
        self._total = sum(wants(*row) for row in journal.answers())
        self._left = chain(journal.loose_files(wants), journal.archives(wants))
        self._next = next(self._left, None)

    def take(self, wait: bool = True) -> Iterator[Assignment]:
        while item := self._next:
            self._next = next(self._left, None)
            yield item

    def has_more(self) -> bool:
        return self._next is not None

    def wait_for_listing(self, seconds: float) -> None:
        pass

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        fixed = []
        for item in outcomes:
            self.errors += item.error is not None
            self.first_error = self.first_error or item.error
            found = item.answer and self._journal.answer_of(item.member or item.number or 0)
            # Ray may repeat a task.
            if found and self._wants(*found):
                fixed.append(Outcome(found[0], answer=self._in_place_of(found[1], item)))
        self._journal.finish(fixed)
        self.files_done += len(fixed)

    def total(self) -> int:
        return self._total

    def extent(self) -> Extent:
        return Extent(self._total)

    def _in_place_of(self, early: StoredAnswer, outcome: Outcome) -> StoredAnswer:
        assert outcome.answer and outcome.tops
        full, (top, probability) = outcome.answer, outcome.tops[early.exit - 1 + early.fused]
        audit = audit_of(self._task, self._risk, self._scores(early), self._scores(full), 1)
        audit.replaced, audit.ran_twice, audit.is_revisit = early.exit, True, True
        is_near = abs(probability - early.probabilities[0]) <= _SAME_PROBABILITY
        audit.is_same_file = top == early.classes[0] and is_near
        full.audit, full.doubt = audit, doubt_of(early, self._metadata.exits)
        full.stake, full.chance = early.stake, early.chance
        return full

    def _scores(self, answer: StoredAnswer) -> Scores:
        """The stored scores, which are all that the decision rests on. The others are 0."""
        scores = np.zeros(self._metadata.score_count, np.float32)
        if self._task.spec.is_raw:
            outputs = answer.raw_outputs()
            return self._task.early_answer(scores) if outputs is None else outputs
        scores[answer.classes + answer.tags] = answer.probabilities + answer.tag_probabilities
        return scores
