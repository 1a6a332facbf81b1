"""A job's progress, in SQLite: the files that were listed, and the outcomes of those done.

A file is known by its name and by its location, and either is enough. So it has one row however
the source is spelt, and after the folder has moved with its job.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from time import monotonic
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import astuple

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.source_file import Kind, SourceFile
from dfbnet.engines.jobs.bound.proof import History
from dfbnet.engines.jobs.outcomes import Answer, Assignment, Member, Outcome, member_key

# A file's name, and then its answer, its error, or the reason for skipping it.
Result: TypeAlias = tuple[str, Answer | None, str | None, str | None]
# Whether to go back to a row, by its number and its answer.
Wanted: TypeAlias = Callable[[int, Answer], bool]

_FORMAT = 1
# Names are bytes, as a file's need not be UTF-8. `run` is the last that listed the file, and NULL
# for an archive's member. A file that is to be done again gets a new number, and so has no outcome.
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE job (record BLOB);
    CREATE TABLE files (
        number INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB UNIQUE, location BLOB UNIQUE,
        kind TEXT, size INTEGER, stamp TEXT, run INTEGER);
    CREATE TABLE outcomes (number INTEGER PRIMARY KEY, answer BLOB, error BLOB, skipped TEXT);
    PRAGMA user_version = {_FORMAT};
    COMMIT;
"""
# The stamp of a file that failed in an earlier run. Its next listing then replaces it.
_RETRY = "retry"
_FAILED = "run IS NOT NULL AND number IN (SELECT number FROM outcomes WHERE error IS NOT NULL)"
_TO_DO = "FROM files LEFT JOIN outcomes USING (number) WHERE outcomes.number IS NULL AND number > ?"
_DONE = "FROM files JOIN outcomes USING (number) WHERE TRUE"
_UNFINISHED = "an earlier run stopped inside this archive; give it as a source to finish it"
_COMMIT_SECONDS = 1.0
_PAGE = 2048

_encode = msgspec.msgpack.Encoder().encode
_decode_answer = msgspec.msgpack.Decoder(Answer).decode


class JobRecord(msgspec.Struct):
    # All rows of one output share these.
    version: str
    top_k: int
    # Of all runs: each source's location, by its name. And where the output was at the time.
    sources: dict[bytes, bytes] = {}
    out: bytes = b""
    # It differs if the latest run had other sources, or a list has been edited since.
    listing: int = 0
    runs: int = 0
    # The latest run wrote the output.
    is_finished: bool = False
    # Of an image, by the exit that answers it, as shares of the main stream's.
    relative_costs: list[float] | None = None
    history: History = msgspec.field(default_factory=History)


class Journal:
    """Threads may share it. No other process can open it meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._committed = monotonic()
        # It is for good. SQLite may have undone what other threads wrote, and reuse their numbers.
        self._failure: DfbnetError | None = None
        try:
            self._database = sqlite3.connect(path, timeout=0, check_same_thread=False)
        except sqlite3.Error as error:
            raise _explained(error, path) from error
        try:
            self._prepare()
        except BaseException:
            self._database.close()
            raise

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
        """Returns how many had failed. With `keep_listing`, what was left can be begun at once."""
        with self._use() as database:
            failed = database.execute(f"UPDATE files SET stamp = ? WHERE {_FAILED}", [_RETRY])
            if not keep_listing:
                self._fail_unfinished_archives()
                database.execute(f"DELETE FROM files WHERE number IN (SELECT number {_TO_DO})", [0])
            return failed.rowcount

    def has_answers(self) -> bool:
        with self._use() as database:
            return any(database.execute("SELECT 1 FROM outcomes WHERE answer IS NOT NULL LIMIT 1"))

    def forget_all(self) -> None:
        with self._use() as database:
            for table in ("job", "files", "outcomes"):
                database.execute(f"DELETE FROM {table}")

    def add(self, files: Sequence[SourceFile], run: int) -> None:
        """Those that are new, have changed or have failed are then to do."""
        rows = [_row(file, run) for file in files]
        with self._use() as database:
            if run > 1:
                database.executemany(
                    "DELETE FROM files WHERE (name = ? OR location = ?) "
                    f"AND (stamp = '{_RETRY}' OR '' NOT IN (stamp, ?3) AND stamp != ?3)",
                    [(name, location, stamp) for name, location, _, _, stamp, _ in rows],
                )
            database.executemany(
                "INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET run = excluded.run",
                rows,
            )
            self._commit_if_due()

    def count_to_do(self, after: int) -> tuple[int, int, int]:
        """Of the files after this number: the last number, the loose ones, and archives' bytes."""
        with self._use() as database:
            last, files, size = database.execute(
                "SELECT (SELECT max(number) FROM files), total(kind != 'archive'), "
                f"total(size * (kind = 'archive')) {_TO_DO}",
                [after],
            ).fetchone()
        return max(last or 0, after), int(files), int(size)

    def to_do(self, after: int) -> list[Assignment]:
        """A page of them, by number. An archive ends the page, as its members take memory."""
        page: list[Assignment] = []
        with self._use() as database:
            query = (
                f"SELECT number, name, location, kind, size {_TO_DO} ORDER BY number LIMIT {_PAGE}"
            )
            # Row by row, as the search for a whole page may pass over every member that is done.
            for number, name, location, kind, size in (rows := database.execute(query, [after])):
                file = SourceFile(os.fsdecode(name), os.fsdecode(location), kind, size)
                if kind == "archive":
                    rows.close()
                    return [*page, Assignment(number, file, self._reopen(name, location))]
                page.append(Assignment(number, file))
        return page

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        """A kill loses what was finished in the last second."""
        with self._use() as database:
            # SQLite limits the values in one statement.
            for start in range(0, len(outcomes), _PAGE):
                _record(database, outcomes[start : start + _PAGE])
            self._commit_if_due()

    def forget_failures_that_are_gone(self, run: int, of_earlier_runs: bool) -> None:
        """After a whole listing. A file that it lacks was deleted, or taken off its list."""
        with self._use() as database:
            database.execute(
                f"DELETE FROM files WHERE {_FAILED} AND run < ? AND (? OR stamp != ?)",
                [run, of_earlier_runs, _RETRY],
            )

    def results(self) -> Generator[Result]:
        """In the order of their names."""
        query = (
            "SELECT name, answer, error, skipped FROM files JOIN outcomes USING (number) "
            "WHERE coalesce(answer, error, skipped) IS NOT NULL ORDER BY name"
        )
        with self._use() as database, closing(database.execute(query)) as rows:
            for name, answer, error, skipped in rows:
                answer, error = answer and _decode_answer(answer), error and os.fsdecode(error)
                yield os.fsdecode(name), answer, error, skipped

    def answers(self) -> Iterator[tuple[int, Answer]]:
        """By their numbers."""
        return self._pages("answer", "answer IS NOT NULL")

    def loose_files(self, wanted: Wanted, run: int) -> Iterator[Assignment]:
        """Of those that have an answer."""
        columns = "answer, name, location, kind, size, run"
        for number, answer, *file in self._pages(columns, "answer IS NOT NULL AND run IS NOT NULL"):
            if wanted(number, answer):
                yield Assignment(number, _where_it_is(run, *file))

    def archives(self, wanted: Wanted, run: int) -> Iterator[Assignment]:
        """Those that have such members."""
        columns = "answer, name, location, kind, size, run"
        for number, _, name, location, *rest in self._pages(columns, "kind = 'archive'"):
            with self._use():
                keys = frozenset(
                    key
                    for key, member, answer in self._members(name, location)
                    if answer and wanted(member, _decode_answer(answer))
                )
            if keys:
                yield Assignment(number, _where_it_is(run, name, location, *rest), wanted=keys)

    def answer_of(self, file: int | Member) -> tuple[int, Answer] | None:
        """With its number."""
        where, values = "number = ?", list[object]([file])
        if isinstance(file, Member):
            where, values = "name = ? OR location = ?", [file.name, file.location]
        with self._use() as database:
            query = f"SELECT number, answer {_DONE} AND answer IS NOT NULL AND ({where})"
            row = database.execute(query, values).fetchone()
            return (row[0], _decode_answer(row[1])) if row else None

    def count_archives(self) -> tuple[int, int]:
        """All of them, and those that could not be read to their end."""
        with self._use() as database:
            archives, failed = database.execute(
                "SELECT count(*), count(error) FROM files JOIN outcomes USING (number) "
                "WHERE kind = 'archive'"
            ).fetchone()
        return archives, failed

    def copy_out(self, copy: Callable[[Path], None]) -> None:
        """While `copy` runs, the file is whole and does not change."""
        with self._use() as database:
            database.commit()
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            copy(self.path)

    def close(self) -> None:
        with self._lock, closing(self._database):
            if not self._failure:
                with self._use() as database:
                    database.commit()
            self._failure = DfbnetError(f"{self.path} is closed")

    def _prepare(self) -> None:
        with self._use() as database:
            # Exclusive, and so without shared memory, the log also works on a network's disk.
            for pragma in (
                "locking_mode = EXCLUSIVE",
                "journal_mode = WAL",
                "synchronous = NORMAL",
            ):
                database.execute(f"PRAGMA {pragma}")
            database.execute("PRAGMA cache_size = -32000")
            (stored,) = database.execute("PRAGMA user_version").fetchone()
            if not stored:
                database.executescript(_SCHEMA)
            elif stored != _FORMAT:
                raise DfbnetError(f"{self.path} is from a newer release of dfbnet; upgrade")

    def _reopen(self, name: bytes, location: bytes) -> frozenset[int]:
        """The members of an archive that are done. Those that failed are forgotten."""
        for _, inside, bounds in _insides(name, location):
            failed = f"SELECT number {inside} AND error IS NOT NULL"
            self._database.execute(f"DELETE FROM files WHERE number IN ({failed})", bounds)
        return frozenset(key for key, _, _ in self._members(name, location))

    def _fail_unfinished_archives(self) -> None:
        """This run may not list them, and going back to their members must still find them."""
        query = f"SELECT number, name, location {_TO_DO} AND kind = 'archive'"
        for number, name, location in self._database.execute(query, [0]).fetchall():
            if any(self._members(name, location)):
                _record(self._database, [Outcome(number, error=_UNFINISHED)])
                update = "UPDATE files SET stamp = ? WHERE number = ?"
                self._database.execute(update, [_RETRY, number])

    def _members(self, name: bytes, location: bytes) -> Iterator[tuple[int, int, bytes | None]]:
        """The key, number and answer of each that is done. Most come twice."""
        for column, inside, bounds in _insides(name, location):
            query = f"SELECT {column}, stamp, number, answer {inside}"
            for path, stamp, number, answer in self._database.execute(query, bounds):
                yield member_key(os.fsdecode(path[len(bounds[0]) :]), stamp), number, answer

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

    def _commit_if_due(self) -> None:
        if monotonic() - self._committed >= _COMMIT_SECONDS:
            self._database.commit()
            self._committed = monotonic()

    @contextmanager
    def _use(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._failure:
                raise self._failure.bare()
            try:
                yield self._database
            except (sqlite3.Error, UnicodeDecodeError, msgspec.DecodeError) as error:
                self._failure = _explained(error, self.path)
                raise self._failure from error


def _explained(error: Exception, path: Path) -> DfbnetError:
    advice = "What was done is kept, and the same command goes on from there"
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
        advice = "Another job is writing this output"
    elif type(error) is sqlite3.DatabaseError or not isinstance(error, sqlite3.Error):
        advice = "It is damaged. To start again, remove it and the output"
    return DfbnetError(f"cannot keep progress in {path}: {error}. {advice}")


def _record(database: sqlite3.Connection, outcomes: Sequence[Outcome]) -> None:
    members: list[object] = []
    for item in outcomes:
        if item.member:
            members += astuple(item.member)
    # The rows of one statement get consecutive numbers.
    added = iter(_replace(database, "files", "(NULL, ?, ?, 'image', ?, ?, NULL)", members))
    values: list[object] = []
    for item in outcomes:
        values += (
            next(added) if item.member else item.number,
            bytearray(_encode(item.answer)) if item.answer else 0,
            os.fsencode(item.error) if item.error else 0,
            item.skipped or 0,
        )
    # sqlite3 binds None and bytes only after a slow search for an adapter.
    _replace(database, "outcomes", "(?, nullif(?, 0), nullif(?, 0), nullif(?, 0))", values)


def _replace(database: sqlite3.Connection, table: str, row: str, values: list[object]) -> range:
    """Inserts rows in one statement, since each statement gives up the GIL and waits for it."""
    if not (count := len(values) // row.count("?")):
        return range(0)
    statement = f"INSERT OR REPLACE INTO {table} VALUES {', '.join([row] * count)}"
    last = database.execute(statement, values).lastrowid or 0
    return range(last - count + 1, last + 1)


def _insides(name: bytes, location: bytes) -> Iterator[tuple[str, str, tuple[bytes, bytes]]]:
    """The two ways to an archive's members: a column, the end of a query, and its values."""
    for column, archive in (("name", name), ("location", location)):
        # "0" is the byte after "/".
        bounds = archive + b"/", archive + b"0"
        yield column, f"{_DONE} AND {column} > ? AND {column} < ?", bounds


def _where_it_is(
    run: int, name: bytes, location: bytes, kind: Kind, size: int | None, listed_in: int
) -> SourceFile:
    """One that this run has listed, and that is not where it was, has moved with its job."""
    own, place = os.fsdecode(name), os.fsdecode(location)
    if listed_in == run and not (storage.is_url(place) or Path(place).exists()):
        place = str(Path(own).absolute())
    return SourceFile(own, place, kind, size)


def _row(file: SourceFile, run: int) -> tuple[bytes, bytes, str, int | None, str, int]:
    name, location = os.fsencode(file.name), os.fsencode(file.location)
    return name, location, file.kind, file.size, file.stamp, run
