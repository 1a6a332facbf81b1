"""The journal's table of the files' extra columns. A file has those of its latest listing."""

import os
import sqlite3
from collections.abc import Iterator, Sequence

from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.jobs.journal_file import replace_rows
from dfbnet.engines.jobs.outcomes import Outcome

# The name that the journal has for a file, which may have been spelt differently since.
_NAME = "(SELECT name FROM files WHERE name = ?1 OR location = ?2)"
_AT_ONCE = 2048


def add_listed(database: sqlite3.Connection, files: Sequence[SourceFile], run: int) -> None:
    rows = [
        (os.fsencode(file.name), os.fsencode(file.location), run, file.extra)
        for file in files
        if file.extra
    ]
    if run > 1:
        delete = f"DELETE FROM extras WHERE name = {_NAME} AND run < ?3"
        database.executemany(delete, [row[:3] for row in rows])
    place = "(SELECT coalesce(max(rowid), 0) + 1 FROM extras)"
    database.executemany(f"INSERT INTO extras VALUES ({_NAME}, ?3, {place}, ?4)", rows)


def add_members(database: sqlite3.Connection, outcomes: Sequence[Outcome]) -> None:
    """A member has one row, whose run and place are 0."""
    new: list[object] = []
    unchanged = []
    for item in outcomes:
        if (member := item.member) and member.extra and item.is_unchanged:
            unchanged.append((member.name, member.location, member.extra))
        elif member and member.extra:
            new += member.name, member.extra
    database.executemany(f"INSERT OR REPLACE INTO extras VALUES ({_NAME}, 0, 0, ?3)", unchanged)
    for start in range(0, len(new), _AT_ONCE):
        replace_rows(database, "extras", "(?, 0, 0, ?)", new[start : start + _AT_ONCE])


def forget_earlier_listings(database: sqlite3.Connection, run: int) -> None:
    """A file that its table no longer names keeps its row, but its id may now be another's."""
    database.execute("DELETE FROM extras WHERE run > 0 AND run < ?", [run])


def stored(database: sqlite3.Connection) -> Iterator[bytes]:
    """In the order of their listing."""
    is_current = "EXISTS (SELECT 1 FROM files WHERE files.name = extras.name)"
    query = f"SELECT extra FROM extras WHERE {is_current} ORDER BY rowid"
    return (extra for (extra,) in database.execute(query))
