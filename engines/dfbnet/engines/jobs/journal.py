"""A job's progress, in SQLite: the files that were listed, and the outcomes of those done.

A file is known by its name and by its location, and either is enough. So it has one row however
the source is spelt, and after the folder has moved with its job.

Every statement must run on SQLite 3.34, which RHEL 9 has.
"""

import os
import sqlite3
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias

import msgspec

from dfbnet.engines.images.source_file import RETRY, Kind, SourceFile, is_parquet
from dfbnet.engines.jobs import journal_extras
from dfbnet.engines.jobs.bound.proof import RoundHistory
from dfbnet.engines.jobs.extra_columns import ExtraColumns
from dfbnet.engines.jobs.journal_file import JournalFile, replace_rows
from dfbnet.engines.jobs.outcomes import (
    Assignment,
    Member,
    Outcome,
    StoredAnswer,
    header_stamp,
    member_key,
)

# A file's name; its answer, its error, or the reason for skipping it; and its extra columns.
FileResult: TypeAlias = tuple[str, StoredAnswer | None, str | None, str | None, bytes | None]
# Whether to revisit a row, by its number and its answer.
Wanted: TypeAlias = Callable[[int, StoredAnswer], bool]

# A member's kind. One of a compressed archive is verified once the reading in which it was seen
# has passed the checksum at the end. If that reading is interrupted, the next must see it again.
_VERIFIED, _SEEN, _UNSEEN = "image", "seen", "unseen"
# For `_row`'s values. A file that this run has listed already may be under way, so it is left.
_LISTED_BEFORE = "(name = ?1 OR location = ?2) AND coalesce(run, 0) < ?6"
_ERROR = "SELECT error FROM outcomes WHERE outcomes.number = files.number"
_FAILED = f"run IS NOT NULL AND ({_ERROR}) IS NOT NULL"
_TO_DO = "FROM files LEFT JOIN outcomes USING (number) WHERE outcomes.number IS NULL AND number > ?"
_DONE = "FROM files JOIN outcomes USING (number) WHERE TRUE"
_FILE = "answer, name, location, kind, size"
_UNFINISHED = "an earlier run stopped inside this archive; give it as a source to finish it"
_PAGE = 2048

_encode = msgspec.msgpack.Encoder().encode
_decode_answer = msgspec.msgpack.Decoder(StoredAnswer).decode


class JobRecord(msgspec.Struct):
    # All rows of one output share these.
    version: str
    top_k: int
    # Each source's location by its name, over all runs; and where the output was at the time.
    sources: dict[bytes, bytes] = {}
    out: bytes = b""
    # A digest, which differs if the latest run had other sources, or a list has been edited.
    listing: int = 0
    runs: int = 0
    # The latest run wrote the output.
    is_finished: bool = False
    # An image's cost by the exit that answers it, as a share of the full model's.
    relative_costs: list[float] | None = None
    history: RoundHistory = msgspec.field(default_factory=RoundHistory)


class Containers(NamedTuple):
    archives: int
    # Archives that could not be read to their end.
    failed_archives: int
    unlisted_folders: int


class Journal(JournalFile):
    def record(self) -> JobRecord | None:
        with self._use() as database:
            row = database.execute("SELECT record FROM job").fetchone()
            return msgspec.msgpack.decode(row[0], type=JobRecord) if row else None

    def store(self, record: JobRecord) -> None:
        with self._use() as database:
            database.execute(
                "INSERT OR REPLACE INTO job (rowid, record) VALUES (1, ?)", [_encode(record)]
            )
            database.commit()

    def begin_run(self, keep_listing: bool) -> int:
        """Returns how many files had failed. With `keep_listing`, loose files can start at once.

        An archive waits until it is listed, or a change to it would have it read twice at a time.
        """
        with self._use() as database:
            failed = database.execute(f"UPDATE files SET stamp = ? WHERE {_FAILED}", [RETRY])
            self._fail_unfinished_archives()
            left = f"SELECT number {_TO_DO} AND (kind = 'archive' OR NOT ?)"
            database.execute(f"DELETE FROM files WHERE number IN ({left})", [0, keep_listing])
            return failed.rowcount

    def has_answers(self) -> bool:
        with self._use() as database:
            return any(database.execute("SELECT 1 FROM outcomes WHERE answer IS NOT NULL LIMIT 1"))

    def forget_all(self) -> None:
        with self._use() as database:
            for table in ("job", "files", "outcomes", "extras"):
                database.execute(f"DELETE FROM {table}")

    def touched(self, files: Sequence[SourceFile], run: int) -> dict[SourceFile, int]:
        """The files whose timestamps have changed but not their size, with their stored CRCs."""
        query = (
            f"SELECT answer {_DONE} AND answer IS NOT NULL AND {_LISTED_BEFORE} "
            "AND size = ?4 AND stamp != ?5"
        )
        with self._use() as database:
            return {
                file: crc
                for file in files
                for (answer,) in database.execute(query, _row(file, run))
                if (crc := _decode_answer(answer).crc) is not None
            }

    def add(self, files: Sequence[SourceFile], run: int, same: Collection[SourceFile] = ()) -> None:
        """Queues the files that are new, failed, or changed and not among the `same`."""
        rows = [_row(file, run) for file in files]
        with self._use() as database:
            if run > 1:
                # The members of an archive that has moved go with it.
                database.executemany(
                    "UPDATE OR IGNORE files "
                    "SET location = CAST(?2 || substr(name, length(?1) + 1) AS BLOB) "
                    "WHERE name > ?3 AND name < ?4 "
                    "AND (SELECT location FROM files WHERE name = ?1) != ?2",
                    [(*row[:2], *_bounds(row[0])) for row in rows if row[2] == "archive"],
                )
                # Format 1 has only a loose file's size, with which its stamp now begins.
                database.executemany(
                    f"DELETE FROM files WHERE {_LISTED_BEFORE} AND (stamp = '{RETRY}' "
                    "OR '' NOT IN (stamp, ?5) AND instr(?5 || ' ', stamp || ' ') != 1)",
                    [row for file, row in zip(files, rows, strict=True) if file not in same],
                )
                database.executemany(
                    "UPDATE OR IGNORE files SET run = ?6, location = ?2, "
                    f"stamp = coalesce(nullif(?5, ''), stamp) WHERE {_LISTED_BEFORE}",
                    rows,
                )
            database.executemany(
                "INSERT OR IGNORE INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows
            )
            database.executemany(
                "INSERT OR REPLACE INTO outcomes (number, error) "
                "SELECT number, ? FROM files WHERE location = ?",
                [
                    (os.fsencode(str(file.content)), os.fsencode(file.location))
                    for file in files
                    if file.kind == "folder"
                ],
            )
            journal_extras.add_listed(database, files, run)
            self._commit_if_due()

    def count_to_do(self, after: int) -> tuple[int, int, int]:
        """For the files after this number: the last number, the loose files, the archive bytes."""
        with self._use() as database:
            last, files, size = database.execute(
                "SELECT (SELECT max(number) FROM files), total(kind != 'archive'), "
                f"total(size * (kind = 'archive')) {_TO_DO}",
                [after],
            ).fetchone()
        return max(last or 0, after), int(files), int(size)

    def to_do(self, after: int) -> list[Assignment]:
        """A page of files to do, by number. An archive ends it, as its members take memory."""
        page: list[Assignment] = []
        with self._use() as database:
            query = (
                f"SELECT number, name, location, kind, size {_TO_DO} ORDER BY number LIMIT {_PAGE}"
            )
            # Row by row, as the search for a whole page may pass over every member that is done.
            for number, name, location, kind, size in (rows := database.execute(query, [after])):
                file = _file(name, location, kind, size)
                if kind == "archive":
                    rows.close()
                    return [*page, Assignment(number, file, self._reopen(name, location))]
                page.append(Assignment(number, file))
        return page

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        """A kill loses what was finished in the last second."""
        with self._use() as database:
            _note_unchanged(
                database, [item.member for item in outcomes if item.member and item.is_unchanged]
            )
            new = [item for item in outcomes if not item.is_unchanged]
            # SQLite limits the values in one statement.
            for start in range(0, len(new), _PAGE):
                _record(database, new[start : start + _PAGE])
            journal_extras.add_members(database, outcomes)
            for item in new:
                if item.is_corrupt or not (
                    item.member or item.answer or item.error or item.skipped
                ):
                    self._end_archive(item)
            self._commit_if_due()

    def forget_failures_that_are_gone(self, run: int, folders: Sequence[str] | None) -> None:
        """After a whole listing. A file that it lacks was deleted, or taken off its list.

        With `folders`, earlier runs had other sources too, so only their failures in these go.
        """
        delete = f"DELETE FROM files WHERE {_FAILED} AND run < ?"
        with self._use() as database:
            database.execute(f"{delete} AND (? OR stamp != ?)", [run, folders is None, RETRY])
            if folders is None:
                journal_extras.forget_earlier_listings(database, run)
            for folder in map(os.fsencode, folders or ()):
                inside = "location = ? OR location > ? AND location < ?"
                database.execute(f"{delete} AND ({inside})", [run, folder, *_bounds(folder)])

    def forget_unverified_members(self) -> None:
        """Once no archive is being read. Their own archives have failed, or no longer hold them."""
        with self._use() as database:
            database.execute("DELETE FROM files WHERE kind IN (?, ?)", [_SEEN, _UNSEEN])

    def results(self) -> Generator[FileResult]:
        """Sorted by name. A file comes once for each row of a table that names it."""
        query = (
            "SELECT name, answer, error, skipped, extra "
            "FROM files JOIN outcomes USING (number) LEFT JOIN extras USING (name) "
            "WHERE coalesce(answer, error, skipped) IS NOT NULL ORDER BY name"
        )
        with self._use() as database, closing(database.execute(query)) as rows:
            for name, answer, error, skipped, extra in rows:
                answer, error = answer and _decode_answer(answer), error and os.fsdecode(error)
                yield os.fsdecode(name), answer, error, skipped, extra

    def extra_columns(self) -> ExtraColumns:
        with self._use() as database:
            return ExtraColumns.of(journal_extras.stored(database))

    def answers(self) -> Iterator[tuple[int, StoredAnswer]]:
        """Each row's number and answer, in ascending order."""
        return self._pages("answer", "answer IS NOT NULL")

    def loose_files(self, wanted: Wanted) -> Iterator[Assignment]:
        """The answered files outside archives that are `wanted`."""
        for number, answer, *file in self._pages(_FILE, "answer IS NOT NULL AND run IS NOT NULL"):
            if wanted(number, answer):
                yield Assignment(number, _file(*file))

    def archives(self, wanted: Wanted) -> Iterator[Assignment]:
        """The archives that have `wanted` members."""
        for number, _, name, location, *rest in self._pages(_FILE, "kind = 'archive'"):
            with self._use():
                keys = frozenset(
                    member_key(path, header_stamp(stamp))
                    for path, stamp, member, answer in self._members(name, location)
                    if answer and wanted(member, _decode_answer(answer))
                )
            if keys:
                yield Assignment(number, _file(name, location, *rest), wanted=keys)

    def answer_of(self, file: int | Member) -> tuple[int, StoredAnswer] | None:
        """A file's number and answer. A member has one only if its bytes are those labelled."""
        where, values = "number = ?", list[object]([file])
        if isinstance(file, Member):
            where = "(name = ? OR location = ?) AND stamp IN (?, ?)"
            # Format 1 has no CRC, so nothing would vouch for a member that awaits its checksum.
            older = None if file.awaits_checksum else header_stamp(file.stamp)
            values = [file.name, file.location, file.stamp, older]
        with self._use() as database:
            query = f"SELECT number, answer {_DONE} AND answer IS NOT NULL AND {where}"
            row = database.execute(query, values).fetchone()
            return (row[0], _decode_answer(row[1])) if row else None

    def count_containers(self) -> Containers:
        with self._use() as database:
            counts = database.execute(
                "SELECT total(kind = 'archive'), total(kind = 'archive' AND error IS NOT NULL), "
                f"total(kind = 'folder') {_DONE} AND kind IN ('archive', 'folder')"
            ).fetchone()
        return Containers(*map(int, counts))

    def _reopen(self, name: bytes, location: bytes) -> frozenset[int]:
        """The members of an archive that are done. Failed members are forgotten."""
        for _, inside, bounds in _insides(name, location):
            failed = f"SELECT number {inside} AND error IS NOT NULL"
            self._database.execute(f"DELETE FROM files WHERE number IN ({failed})", bounds)
        # A table's members are named for their rows, so those that it has lost would be duplicates.
        is_a_table = is_parquet(os.fsdecode(name))
        self._set_kind(name, location, _UNSEEN, "TRUE" if is_a_table else f"kind = '{_SEEN}'")
        return frozenset(member_key(*member[:2]) for member in self._members(name, location))

    def _end_archive(self, end: Outcome) -> None:
        query = "SELECT name, location FROM files WHERE number = ?"
        for name, location in self._database.execute(query, [end.number]).fetchall():
            if end.is_corrupt:
                # Members with no CRC are from format 1, which verified no checksum.
                self._set_kind(name, location, _UNSEEN, "stamp NOT LIKE '% % %'")
            else:
                self._set_kind(name, location, _VERIFIED, f"kind = '{_SEEN}'")

    def _set_kind(self, name: bytes, location: bytes, kind: str, condition: str) -> None:
        """Sets the kind of an archive's members that meet the condition."""
        for _, inside, bounds in _insides(name, location):
            members = f"SELECT number {inside} AND {condition}"
            self._database.execute(
                f"UPDATE files SET kind = ? WHERE number IN ({members})", [kind, *bounds]
            )

    def _fail_unfinished_archives(self) -> None:
        """This run may not list these archives, and a revisit must still find their members."""
        query = f"SELECT number, name, location {_TO_DO} AND kind = 'archive'"
        for number, name, location in self._database.execute(query, [0]).fetchall():
            if any(self._members(name, location)):
                _record(self._database, [Outcome(number, error=_UNFINISHED)])
                update = "UPDATE files SET stamp = ? WHERE number = ?"
                self._database.execute(update, [RETRY, number])

    def _members(
        self, name: bytes, location: bytes
    ) -> Iterator[tuple[str, str, int, bytes | None]]:
        """The path, stamp, number and answer of each finished member. Most come twice."""
        for column, inside, bounds in _insides(name, location):
            query = f"SELECT {column}, stamp, number, answer {inside}"
            for path, stamp, number, answer in self._database.execute(query, bounds):
                yield os.fsdecode(path[len(bounds[0]) :]), stamp, number, answer

    def _pages(self, columns: str, condition: str) -> Iterator[tuple[Any, ...]]:
        """A number, its answer and other columns. The journal is free between two pages."""
        query = f"SELECT number, {columns} {_DONE} AND {condition} AND number > ? ORDER BY number"
        after = 0
        while True:
            with self._use() as database:
                rows = database.execute(f"{query} LIMIT {_PAGE}", [after]).fetchall()
                page: list[tuple[Any, ...]] = [
                    (row[0], row[1] and _decode_answer(row[1]), *row[2:]) for row in rows
                ]
            if not page:
                return
            yield from page
            after = page[-1][0]


def _record(database: sqlite3.Connection, outcomes: Sequence[Outcome]) -> None:
    members: list[object] = []
    for item in outcomes:
        if member := item.member:
            members += member.name, member.location, _kind(member), member.size, member.stamp
    # The rows of one statement get consecutive numbers.
    added = iter(replace_rows(database, "files", "(NULL, ?, ?, ?, ?, ?, NULL)", members))
    values: list[object] = []
    for item in outcomes:
        values += (
            next(added) if item.member else item.number,
            bytearray(_encode(item.answer)) if item.answer else 0,
            os.fsencode(item.error) if item.error else 0,
            item.skipped or 0,
        )
    # sqlite3 binds None and bytes only after a slow search for an adapter.
    replace_rows(database, "outcomes", "(?, nullif(?, 0), nullif(?, 0), nullif(?, 0))", values)


def _note_unchanged(database: sqlite3.Connection, members: Sequence[Member]) -> None:
    """A verified member stays verified. One from format 1 gets its CRC, and counts as new."""
    database.executemany(
        "UPDATE files SET kind = ?3, stamp = ?4 WHERE (name = ?1 OR location = ?2) "
        f"AND NOT (kind = '{_VERIFIED}' AND stamp = ?4)",
        [(member.name, member.location, _kind(member), member.stamp) for member in members],
    )


def _kind(member: Member) -> str:
    return _SEEN if member.awaits_checksum else _VERIFIED


def _insides(name: bytes, location: bytes) -> Iterator[tuple[str, str, tuple[bytes, bytes]]]:
    """The two ways to an archive's members: a column, the end of a query, and its values."""
    for column, archive in (("name", name), ("location", location)):
        yield column, f"{_DONE} AND {column} > ? AND {column} < ?", _bounds(archive)


def _bounds(parent: bytes) -> tuple[bytes, bytes]:
    """The names under it lie between these, as "0" is the byte after "/"."""
    return parent + b"/", parent + b"0"


def _file(name: bytes, location: bytes, kind: Kind, size: int | None) -> SourceFile:
    return SourceFile(os.fsdecode(name), os.fsdecode(location), kind, size)


def _row(file: SourceFile, run: int) -> tuple[bytes, bytes, str, int | None, str, int]:
    name, location = os.fsencode(file.name), os.fsencode(file.location)
    return name, location, file.kind, file.size, file.stamp, run
