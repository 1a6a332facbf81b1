"""A job's progress, in SQLite: the files that were listed, and the outcomes of those done.

A file is known by its name and by its location, and either is enough. So it has one row however
the source is spelt, and after the folder has moved with its job.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

import msgspec

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.jobs.outcomes import Answer, Assignment, Outcome, member_key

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
_COMMIT_SECONDS = 1.0
_PAGE = 2048

_encode = msgspec.msgpack.Encoder().encode
_decode_answer = msgspec.msgpack.Decoder(Answer).decode


class JobRecord(msgspec.Struct):
    # All rows of one output share these.
    version: str
    top_k: int
    # The locations of the latest run's sources, and of those of all runs.
    sources: frozenset[bytes] = frozenset()
    all_sources: frozenset[bytes] = frozenset()
    runs: int = 0
    # The latest run wrote the output.
    is_finished: bool = False
    # Of an image, by the exit that answers it, as shares of the main stream's.
    relative_costs: list[float] | None = None


class Journal:
    """Threads may share it. No other process can open it meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._committed = monotonic()
        with self._errors():
            self._database = sqlite3.connect(path, timeout=0, check_same_thread=False)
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

    def begin_run(self, keep_listing: bool) -> None:
        """With `keep_listing`, the files that an earlier run left can be begun at once."""
        with self._use() as database:
            database.execute(f"UPDATE files SET stamp = ? WHERE {_FAILED}", [_RETRY])
            if not keep_listing:
                database.execute(f"DELETE FROM files WHERE number IN (SELECT number {_TO_DO})", [0])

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
                "SELECT max(number), total(kind != 'archive'), "
                f"total(size * (kind = 'archive')) {_TO_DO}",
                [after],
            ).fetchone()
        return last or after, int(files), int(size)

    def to_do(self, after: int) -> list[Assignment]:
        """A page of them, by number. An archive ends the page, as its members take memory."""
        page: list[Assignment] = []
        with self._use() as database:
            query = (
                f"SELECT number, name, location, kind, size {_TO_DO} ORDER BY number LIMIT {_PAGE}"
            )
            for number, name, location, kind, size in database.execute(query, [after]).fetchall():
                file = SourceFile(os.fsdecode(name), os.fsdecode(location), kind, size)
                if kind == "archive":
                    return [*page, Assignment(number, file, self._members_done(name, location))]
                page.append(Assignment(number, file))
        return page

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        """A kill loses what was finished in the last second."""
        rows = []
        with self._use() as database:
            for item in outcomes:
                number = item.number
                if item.member:
                    insert = "INSERT OR REPLACE INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?)"
                    number = database.execute(insert, _row(item.member, None)).lastrowid
                answer, error = (
                    item.answer and _encode(item.answer),
                    item.error and os.fsencode(item.error),
                )
                rows.append((number, answer, error, item.skipped))
            database.executemany("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?)", rows)
            self._commit_if_due()

    def forget_failures_that_are_gone(self, run: int, of_earlier_runs: bool) -> None:
        """After a whole listing. A file that it lacks was deleted, or taken off its list."""
        with self._use() as database:
            database.execute(
                f"DELETE FROM files WHERE {_FAILED} AND run < ? AND (? OR stamp != ?)",
                [run, of_earlier_runs, _RETRY],
            )

    def results(self) -> Iterator[tuple[str, Answer | None, str | None, str | None]]:
        """By name: each file's answer, error, or reason for being skipped."""
        with self._use() as database:
            for name, answer, error, skipped in database.execute(
                "SELECT name, answer, error, skipped FROM files JOIN outcomes USING (number) "
                "WHERE coalesce(answer, error, skipped) IS NOT NULL ORDER BY name"
            ):
                answer, error = answer and _decode_answer(answer), error and os.fsdecode(error)
                yield os.fsdecode(name), answer, error, skipped

    def copy_out(self, copy: Callable[[Path], None]) -> None:
        """While `copy` runs, the file is whole and does not change."""
        with self._use() as database:
            database.commit()
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            copy(self.path)

    def close(self) -> None:
        with self._use() as database:
            try:
                database.commit()
            finally:
                database.close()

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

    def _members_done(self, name: bytes, location: bytes) -> frozenset[int]:
        done: set[int] = set()
        for column, archive in (("name", name), ("location", location)):
            # "0" is the byte after "/".
            found = self._database.execute(
                f"SELECT {column}, stamp FROM files JOIN outcomes USING (number) "
                f"WHERE {column} > ? AND {column} < ? AND error IS NULL",
                [archive + b"/", archive + b"0"],
            )
            start = len(archive) + 1
            done.update(member_key(os.fsdecode(path[start:]), stamp) for path, stamp in found)
        return frozenset(done)

    def _commit_if_due(self) -> None:
        if monotonic() - self._committed >= _COMMIT_SECONDS:
            self._database.commit()
            self._committed = monotonic()

    @contextmanager
    def _use(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._errors():
            yield self._database

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            advice = "What was done is kept, and the same command goes on from there"
            if "locked" in str(error):
                advice = "Another job is writing this output"
            elif type(error) is sqlite3.DatabaseError:
                advice = "To start again, remove it and the output"
            raise DfbnetError(f"cannot keep progress in {self.path}: {error}. {advice}") from error


def _row(
    file: SourceFile, run: int | None
) -> tuple[bytes, bytes, str, int | None, str, int | None]:
    name, location = os.fsencode(file.name), os.fsencode(file.location)
    return name, location, file.kind, file.size, file.stamp, run
