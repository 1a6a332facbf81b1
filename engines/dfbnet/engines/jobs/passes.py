"""A run's passes over its files: the first, and any that the bound then needs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from time import monotonic

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.jobs.auditing import Policy
from dfbnet.engines.jobs.backlog import Backlog
from dfbnet.engines.jobs.bound.evidence import JobEvidence
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.jobs.bound.proof import JobProof
from dfbnet.engines.jobs.bound.rounds import Rounds
from dfbnet.engines.jobs.destination import Destination
from dfbnet.engines.jobs.journal import JobRecord, Journal
from dfbnet.engines.jobs.labeller import Labeller, Work
from dfbnet.engines.jobs.outcomes import StoredAnswer
from dfbnet.engines.jobs.revisit import Revisit
from dfbnet.engines.jobs.summary import ThisRun
from dfbnet.engines.terminal import progress

log = logging.getLogger(__name__)

# After this many failed reads in a row the job stops, as the rest would fail as slowly.
_LONGEST_OUTAGE = 100


class Passes:
    def __init__(
        self,
        journal: Journal,
        record: JobRecord,
        destination: Destination,
        metadata: ModelMetadata,
        labeller: Labeller,
        promise: Promise | None,
    ) -> None:
        self.run = ThisRun(files=0, seconds=0)
        self._journal, self._record, self._destination = journal, record, destination
        self._metadata, self._labeller = metadata, labeller
        flags = [flag.class_id for flag in metadata.task.flags]
        self._proof = promise and JobProof(promise, flags, metadata.exits, record.history, self)
        self._earlier_rows: int | None = None
        # If an outage stopped the round, that storage may be gone, and must not stop every run.
        self._resumes_a_round = not all(item.is_done for item in record.history.rounds)

    def label(self, backlog: Backlog, failed_before: int) -> None:
        # Files that failed before are retried one after another, which is no outage.
        self._process("Classifying", backlog, self._first_policy, failed_before)
        self.run.files = backlog.files_done

    def prove_bound(self) -> JobEvidence | None:
        return self._proof.complete() if self._proof else None

    def answers(self) -> Iterator[tuple[int, StoredAnswer]]:
        return self._journal.answers()

    def revisit(self, rounds: Rounds) -> None:
        assert self._proof
        risk = self._proof.promise.goal.risk
        revisit = Revisit(self._journal, rounds, self._metadata, risk)
        log.info("Revisiting %s files, to prove the bound", f"{revisit.total():,}")
        self._process(
            "Revisiting", revisit, lambda: "full", revisit.total() * self._resumes_a_round
        )
        if revisit.errors:
            log.info(
                "%d files could not be read again (%s). The bound counts their rows as changed, "
                "and they fail if it cannot be proved with them",
                *(revisit.errors, revisit.first_error),
            )
        self.run.read_again += revisit.files_done

    def save(self) -> None:
        self._journal.store(self._record)
        # At once, or a machine that resumes the job would draw other rows.
        self._destination.save(self._journal)

    def _first_policy(self) -> Policy:
        if not self._proof:
            return "fixed"
        pace = self._proof.pace()
        if self._earlier_rows is None:
            self._earlier_rows = pace.rows
        return replace(pace, earlier_rows=self._earlier_rows)

    def _process(self, title: str, work: Work, policy: Callable[[], Policy], excused: int) -> None:
        started, outage = monotonic(), 0
        with progress(title) as show, closing(self._labeller.process(work, policy)) as results:
            for outcomes in results:
                work.finish(outcomes)
                show(work.files_done, work.total())
                self._destination.save_if_due(self._journal)
                for item in outcomes:
                    outage = outage + 1 if item.is_outage else 0
                    if outage == excused + _LONGEST_OUTAGE:
                        raise DfbnetError(
                            f"storage has failed {outage} reads in a row ({item.error}). "
                            "Progress is saved, and the same command resumes the job"
                        )
        self.run.seconds += monotonic() - started
