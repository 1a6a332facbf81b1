"""A job, from end to end: resume, list and label, prove the bound, write, and summarise."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.digests import digest
from dfbnet.engines.jobs.backlog import Backlog
from dfbnet.engines.jobs.bound.evidence import JobEvidence
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.jobs.bound.rounds import is_unchecked
from dfbnet.engines.jobs.destination import Destination
from dfbnet.engines.jobs.extra_columns import ExtraColumns
from dfbnet.engines.jobs.journal import FileResult, JobRecord, Journal
from dfbnet.engines.jobs.labeller import Labeller
from dfbnet.engines.jobs.passes import Passes
from dfbnet.engines.jobs.summary import OutputTally, Summary
from dfbnet.engines.jobs.tables import Layout, OutputRow, writer_for
from dfbnet.engines.sources.listing import Source

log = logging.getLogger(__name__)

_UNCHECKED = (
    "its early answer is left out: the output is not shown to be within the bound with it, "
    "and the file cannot be read again or scored by the full model"
)


def run_job(
    sources: Sequence[Source],
    destination: Destination,
    layout: Layout,
    labeller: Labeller,
    promise: Promise | None = None,
    is_outside_bound: bool = False,
) -> Summary:
    """With a `promise`, nothing is written until the output is proved to keep it."""
    with destination.journal() as journal:
        record = _record_to_resume(journal, destination, layout)
        has_all_sources = _note_sources(record, sources, destination)
        listing = digest(repr([*map(_identity, sources)]).encode())
        failed_before = journal.begin_run(keep_listing=listing == record.listing)
        record.listing, record.runs, record.is_finished = listing, record.runs + 1, False
        journal.store(record)

        passes = Passes(journal, record, destination, layout.metadata, labeller, promise)
        with Backlog(journal, sources, record.runs) as backlog:
            passes.label(backlog, failed_before)
        folders = [item.file.location for item in sources if item.kind == "folder"]
        # Each match of a pattern is a source, so one that was deleted is no longer given.
        earlier = map(os.fsdecode, record.sources.values())
        folders += (path for path in earlier if not (storage.is_url(path) or os.path.lexists(path)))
        journal.forget_failures_that_are_gone(record.runs, None if has_all_sources else folders)
        journal.forget_unverified_members()

        evidence = passes.prove_bound()
        tally = OutputTally(layout, backlog.skipped, journal.count_containers(), evidence)

        def write(path: Path) -> None:
            extras = journal.extra_columns()
            with closing(journal.results()) as results:
                rows = _rows(results, layout, extras, tally, evidence)
                writer_for(destination.out)(path, layout, extras, rows)
            if not tally.rows:
                raise tally.skipped.no_images_in(", ".join(str(item.file) for item in sources))

        destination.publish(write)
        record.is_finished = True
        journal.store(record)
        # Last, as the output should not wait for it, and once for the whole job.
        if record.relative_costs is None and (costs := labeller.costs()):
            record.relative_costs = (costs.outcome_ms / costs.main_ms).tolist()
            journal.store(record)
    return tally.summary(destination.out, record.relative_costs, passes.run, is_outside_bound)


def _identity(source: Source) -> tuple[str, ...]:
    """What a listing depends on."""
    return source.file.location, source.file.stamp, *filter(None, [source.column])


def _record_to_resume(journal: Journal, destination: Destination, layout: Layout) -> JobRecord:
    record = journal.record()
    if record and (record.version, record.top_k) == (layout.version, layout.top_k):
        log.info("Resuming from %s", destination.journal_name)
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
        other = storage.redacted(os.fsdecode(min(others)))
        log.info("The output keeps its rows from other sources, such as %s", other)
    return not others


def _mixture(destination: Destination, difference: str) -> DfbnetError:
    return DfbnetError(
        f"{destination.out} was started {difference}. One output never mixes the two: "
        f"choose another --out, or remove it and {destination.journal_name} to start again"
    )


def _rows(
    results: Iterable[FileResult],
    layout: Layout,
    extras: ExtraColumns,
    tally: OutputTally,
    evidence: JobEvidence | None,
) -> Iterator[OutputRow]:
    needs_check = evidence is not None and not evidence.is_enough
    previous, row = None, None
    for name, answer, error, skipped, extra in results:
        if name == previous:
            tally.repeats += row is not None
        elif answer and needs_check and is_unchecked(answer, layout.metadata.exits):
            tally.add_failure(row := layout.failed_row(name, _UNCHECKED))
        elif answer:
            tally.add(answer)
            row = layout.row(name, answer)
        elif error:
            tally.add_failure(row := layout.failed_row(name, error))
        else:
            tally.skipped.add(name, str(skipped))
            row = None
        previous = name
        if row:
            yield msgspec.to_builtins(row) | extras.cells(extra) if extras.names else row
