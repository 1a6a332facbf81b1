"""The SQLite file under a job's journal: its format, its lock, its commits and its failures."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from time import monotonic

import msgspec

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.source_file import RETRY

_FORMAT = 2
# Names are bytes, as a file's need not be UTF-8. `run` is the last that listed the file, and NULL
# for an archive's member. A file that is to be done again gets a new number, and so has no outcome.
# A file has a row in `extras` for each row of a table that names it.
_EXTRAS = """
    CREATE TABLE IF NOT EXISTS extras (
        name BLOB, run INTEGER, place INTEGER, extra BLOB, PRIMARY KEY (name, run, place))
"""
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
# Format 1 could take a damaged archive for a whole one, so each is read once more.
_FROM_FORMAT_1 = f"""
    BEGIN;
    UPDATE files SET stamp = '{RETRY}' WHERE kind = 'archive';
    PRAGMA user_version = {_FORMAT};
    COMMIT;
"""
_COMMIT_SECONDS = 1.0


class JournalFile:
    """Threads may share it. No other process can open it meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._committed = monotonic()
        # Permanent: SQLite may have undone what other threads wrote, and would reuse their numbers.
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
            elif stored == 1:
                database.executescript(_FROM_FORMAT_1)
            elif stored != _FORMAT:
                raise DfbnetError(f"{self.path} is from a newer release of dfbnet; upgrade")
            database.execute(_EXTRAS)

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


def replace_rows(database: sqlite3.Connection, table: str, row: str, values: list[object]) -> range:
    """Inserts rows in one statement, since each statement gives up the GIL and waits for it."""
    if not (count := len(values) // row.count("?")):
        return range(0)
    statement = f"INSERT OR REPLACE INTO {table} VALUES {', '.join([row] * count)}"
    last = database.execute(statement, values).lastrowid or 0
    return range(last - count + 1, last + 1)


def _explained(error: Exception, path: Path) -> DfbnetError:
    advice = "Progress is saved, and the same command resumes the job"
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
        advice = "Another job is writing this output"
    elif type(error) is sqlite3.DatabaseError or not isinstance(error, sqlite3.Error):
        advice = "It is damaged. To start again, remove it and the output"
    return DfbnetError(f"cannot keep progress in {path}: {error}. {advice}")
