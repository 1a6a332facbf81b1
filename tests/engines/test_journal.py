"""A job's journal by itself, with no model."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import astuple

from dfbnet.engines import DfbnetError
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.jobs.journal import JobRecord, Journal
from dfbnet.engines.jobs.outcomes import Member, Outcome, StoredAnswer


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_after_one_write_has_failed_no_other_is_kept():
    with closing(Journal(Path("journal"))) as journal:
        journal.store(JobRecord("a", 1))
        journal._database.execute("PRAGMA max_page_count = 1")
        with pytest.raises(DfbnetError, match="full"):
            journal.add([SourceFile(f"{n}.png", f"/{n}.png") for n in range(1000)], 1)
        # Its number was undone with the rest, and would go to another file.
        with pytest.raises(DfbnetError, match="full"):
            journal.finish([Outcome(1, error="any")])


def member(name):
    return Member(bytearray(name), bytearray(b"/" + name), 5, "5 0")


def test_each_outcome_is_stored_with_its_own_file_and_a_repeated_name_keeps_its_last():
    answer = StoredAnswer(1, False, [3], [0.5], [], [])
    # More values than SQLite takes in one statement.
    many = [Outcome(None, member(b"z/%05d" % n), error=str(n)) for n in range(70_000)]
    with closing(Journal(Path("journal"))) as journal:
        journal.add([SourceFile("b.png", "/b.png")], 1)
        journal.finish(
            [
                Outcome(None, member(b"a/0"), skipped="a link"),
                Outcome(1, error="damaged"),
                Outcome(None, member(b"a/\xe9"), skipped="hidden"),
                Outcome(None, member(b"a/0"), answer),
                *many,
            ]
        )
        assert [row[:4] for row in journal.results()] == [
            ("a/0", answer, None, None),
            (os.fsdecode(b"a/\xe9"), None, None, "hidden"),
            ("b.png", None, "damaged", None),
            *((f"z/{n:05}", None, str(n), None) for n in range(len(many))),
        ]
    with closing(sqlite3.connect("journal")) as database:
        stored = database.execute("SELECT * FROM files WHERE name = ?", [b"a/0"]).fetchone()
    assert stored[1:] == (b"a/0", b"/a/0", "image", 5, "5 0", None)


def test_going_back_takes_a_member_only_with_the_bytes_that_were_labelled():
    def found(stamp, awaits_checksum):
        return bool(journal.answer_of(Member(*astuple(stored)[:3], stamp, awaits_checksum)))

    answer, stored = StoredAnswer(1, False, [3], [0.5], [], []), member(b"a/0")
    with closing(Journal(Path("journal"))) as journal:
        journal.finish([Outcome(None, stored, answer)])
        assert (found("5 0 77", False), found("5 0 77", True)) == (True, False)
        stored.stamp = "5 0 77"
        journal.finish([Outcome(None, stored, is_unchanged=True)])
        assert (found("5 0 77", True), found("5 0 78", False)) == (True, False)


def test_listing_what_is_done_does_not_count_it_again():
    with closing(Journal(Path("journal"))) as journal:
        journal.add([SourceFile(f"{n}.png", f"/{n}.png") for n in range(3)], 1)
        journal.finish([Outcome(number, skipped="any") for number in (1, 2, 3)])
        assert journal.count_to_do(0) == (3, 0, 0)
