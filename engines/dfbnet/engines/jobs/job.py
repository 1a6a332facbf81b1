"""A job, from end to end: resume, list and label, write the output, and sum it up."""

import logging
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Protocol

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.images.digests import digest
from dfbnet.engines.jobs.backlog import Backlog
from dfbnet.engines.jobs.destination import Destination
from dfbnet.engines.jobs.journal import JobRecord, Journal, Result
from dfbnet.engines.jobs.outcomes import Outcome
from dfbnet.engines.jobs.summary import Summary, Tally, ThisRun
from dfbnet.engines.jobs.tables import Layout, Row, writer_for
from dfbnet.engines.sources.listing import Source
from dfbnet.engines.terminal import progress

log = logging.getLogger(__name__)

# Reads that storage may fail in a row. Past that, the rest would only fail as slowly.
_LONGEST_OUTAGE = 100


class Workers(Protocol):
    """This machine, or a cluster."""

    def work_off(self, backlog: Backlog) -> Generator[list[Outcome]]: ...

    def costs(self) -> Costs | None:
        """None where there are no exits, or the main stream cannot be timed."""


def run_job(
    sources: Sequence[Source], destination: Destination, layout: Layout, workers: Workers
) -> Summary:
    with destination.journal() as journal:
        record = _record_to_go_on_with(journal, destination, layout)
        has_all_sources = _note_sources(record, sources, destination)
        listing = digest(repr([(item.file.location, item.file.stamp) for item in sources]).encode())
        failed_before = journal.begin_run(keep_listing=listing == record.listing)
        record.listing, record.runs, record.is_finished = listing, record.runs + 1, False
        journal.store(record)

        with Backlog(journal, sources, record.runs) as backlog:
            # Those that failed before are tried again side by side, which is no outage.
            run = _label(backlog, workers, journal, destination, failed_before + _LONGEST_OUTAGE)
        journal.forget_failures_that_are_gone(record.runs, of_earlier_runs=has_all_sources)

        tally = Tally(layout, backlog.skipped, *journal.count_archives())

        def write(path: Path) -> None:
            with closing(journal.results()) as results:
                writer_for(destination.out)(path, layout, _rows(results, layout, tally))
            if not tally.rows:
                names = ", ".join(item.file.name for item in sources)
                raise DfbnetError(f"{names} holds no images")

        destination.publish(write)
        record.is_finished = True
        journal.store(record)
        # Last, as the output should not wait for it, and once for the whole job.
        if record.relative_costs is None and (costs := workers.costs()):
            record.relative_costs = (costs.outcome_ms / costs.main_ms).tolist()
            journal.store(record)
    return tally.summary(destination.out, record.relative_costs, run)


def _record_to_go_on_with(journal: Journal, destination: Destination, layout: Layout) -> JobRecord:
    record = journal.record()
    if record and (record.version, record.top_k) == (layout.version, layout.top_k):
        log.info("Going on from %s", destination.journal_name)
        return record
    # To remove a finished output is to ask for a new one.
    if record and journal.has_answers() and (destination.has_output() or not record.is_finished):
        difference = f"with --top-k {record.top_k}, and this run has {layout.top_k}"
        if record.version != layout.version:
            difference = (
                f"by version {record.version} of a model, and this bundle, with these thresholds, "
                f"is {layout.version}"
            )
        raise _mixture(destination, difference)
    journal.forget_all()
    return JobRecord(layout.version, layout.top_k)


def _note_sources(record: JobRecord, sources: Sequence[Source], destination: Destination) -> bool:
    """Returns whether these are all that the job has ever had."""
    given = {os.fsencode(item.file.name): os.fsencode(item.file.location) for item in sources}
    has_moved = record.out != (out := os.fsencode(destination.location))
    for name, location in given.items():
        before = record.sources.get(name, location)
        # The files of the two would have the same names, and be taken for each other.
        if before != location and not has_moved and Path(os.fsdecode(before)).exists():
            was, now = map(os.fsdecode, (before, location))
            raise _mixture(destination, f"when {os.fsdecode(name)} was {was}, and now it is {now}")
    record.sources, record.out = record.sources | given, out
    others = {*record.sources.values()} - {*given.values()}
    if others:
        log.info(
            "The output keeps its rows from other sources, such as %s", os.fsdecode(min(others))
        )
    return not others


def _mixture(destination: Destination, difference: str) -> DfbnetError:
    return DfbnetError(
        f"{destination.out} was begun {difference}. One output never mixes the two: "
        f"choose another --out, or remove it and {destination.journal_name} to start again"
    )


def _label(
    backlog: Backlog, workers: Workers, journal: Journal, destination: Destination, patience: int
) -> ThisRun:
    started, outage = monotonic(), 0
    with progress("Classifying") as show, closing(workers.work_off(backlog)) as results:
        for outcomes in results:
            backlog.finish(outcomes)
            show(backlog.files_done, backlog.total())
            destination.save_if_due(journal)
            for item in outcomes:
                outage = outage + 1 if item.is_outage else 0
                if outage == patience:
                    raise DfbnetError(
                        f"storage has failed {outage} reads in a row ({item.error}). "
                        "What was done is kept, and the same command goes on from there"
                    )
    return ThisRun(files=backlog.files_done, seconds=monotonic() - started)


def _rows(results: Iterable[Result], layout: Layout, tally: Tally) -> Iterator[Row]:
    for name, answer, error, skipped in results:
        if answer:
            tally.add(answer)
            yield layout.row(name, answer)
        elif error:
            tally.add_failure(row := layout.failed_row(name, error))
            yield row
        else:
            tally.skipped.add(name, str(skipped))
