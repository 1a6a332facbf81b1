"""A job, from end to end: resume, list and label, write the output, and sum it up."""

import logging
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Protocol

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.jobs.backlog import Backlog
from dfbnet.engines.jobs.destination import Destination
from dfbnet.engines.jobs.journal import JobRecord, Journal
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
        record = _begin(journal, sources, destination, layout)
        with Backlog(journal, sources, record.runs) as backlog:
            run = _label(backlog, workers, journal, destination)
        journal.forget_failures_that_are_gone(record.runs, record.sources == record.all_sources)

        tally = Tally(layout, backlog.skipped)

        def write(path: Path) -> None:
            writer_for(destination.out)(path, layout, _rows(journal, layout, tally))
            if not tally.rows:
                raise DfbnetError(
                    f"{', '.join(item.file.name for item in sources)} holds no images"
                )

        destination.publish(write)
        record.is_finished = True
        journal.store(record)
        # Last, as the output should not wait for it, and once for the whole job.
        if record.relative_costs is None and (costs := workers.costs()):
            record.relative_costs = (costs.outcome_ms / costs.main_ms).tolist()
            journal.store(record)
    return tally.summary(destination.out, record.relative_costs, run)


def _begin(
    journal: Journal, sources: Sequence[Source], destination: Destination, layout: Layout
) -> JobRecord:
    record = journal.record()
    if record and (record.version, record.top_k) != (layout.version, layout.top_k):
        # To remove a finished output is to ask for a new one.
        is_removed = record.is_finished and not destination.has_output()
        if journal.has_answers() and not is_removed:
            raise _mixture(record, destination, layout)
        journal.forget_all()
        record = None
    if record:
        log.info("Going on from %s", destination.journal_name)
    record = record or JobRecord(layout.version, layout.top_k)
    locations = frozenset(os.fsencode(source.file.location) for source in sources)
    journal.begin_run(keep_listing=locations == record.sources)
    record.sources, record.all_sources = locations, record.all_sources | locations
    record.runs, record.is_finished = record.runs + 1, False
    journal.store(record)
    return record


def _mixture(record: JobRecord, destination: Destination, layout: Layout) -> DfbnetError:
    difference = f"with --top-k {record.top_k}, and this run has {layout.top_k}"
    if record.version != layout.version:
        difference = (
            f"by version {record.version} of a model, and this bundle, with these thresholds, "
            f"is {layout.version}"
        )
    return DfbnetError(
        f"{destination.out} was begun {difference}. One output never mixes the two: "
        f"choose another --out, or remove it and {destination.journal_name} to start again"
    )


def _label(
    backlog: Backlog, workers: Workers, journal: Journal, destination: Destination
) -> ThisRun:
    started, outage = monotonic(), 0
    with progress("Classifying") as show, closing(workers.work_off(backlog)) as results:
        for outcomes in results:
            backlog.finish(outcomes)
            show(backlog.files_done, backlog.total())
            destination.save_if_due(journal)
            for item in outcomes:
                outage = outage + 1 if item.is_outage else 0
                if outage == _LONGEST_OUTAGE:
                    raise DfbnetError(
                        f"storage has failed {outage} reads in a row ({item.error}). "
                        "What was done is kept, and the same command goes on from there"
                    )
    return ThisRun(files=backlog.files_done, seconds=monotonic() - started)


def _rows(journal: Journal, layout: Layout, tally: Tally) -> Iterator[Row]:
    for name, answer, error, skipped in journal.results():
        if skipped:
            tally.skipped.add(name, skipped)
            continue
        row = layout.row(name, answer, error)
        if answer:
            tally.add(answer)
        else:
            tally.add_failure(row["file"], row["error"])
        yield row
