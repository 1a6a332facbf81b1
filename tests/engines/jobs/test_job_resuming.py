"""`classify --out`: resuming after any interruption."""

import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from dfbnet.engines import DfbnetError, storage
from dfbnet.engines.images.decoder_processes import HAS_SHARED_MEMORY
from dfbnet.engines.jobs import tables
from dfbnet.engines.jobs.journal import Journal
from dfbnet.engines.runtime import image_stream
from stored_images import close_folder, read_rows, tar_of, write_files


@pytest.mark.parametrize("source", ["images", "shard.tar.gz", "list.txt"])
def test_a_job_resumes_with_what_is_left(job, interrupted, files, source):
    many = {f"{copy}-{name}": content for copy in "abc" for name, content in files.items()}
    write_files(Path("images"), many)
    Path("shard.tar.gz").write_bytes(tar_of(many, "w:gz"))
    Path("list.txt").write_text("\n".join(f"images/{name}" for name in many))
    interrupted(source)
    assert not Path("out.jsonl").exists()
    assert job(source).this_run.files == len(many) - 32
    job(source, out="whole.jsonl")
    resumed, whole = (read_rows(name).items() for name in ("out.jsonl", "whole.jsonl"))
    assert [(n, row["label"]) for n, row in resumed] == [(n, row["label"]) for n, row in whole]
    assert job(source).this_run.files == 0


@pytest.mark.slow
def test_shards_that_processes_read_are_resumed_with_the_right_rows(
    job, interrupted, files, scores, monkeypatch
):
    monkeypatch.setattr(image_stream, "HAS_SHARED_MEMORY", HAS_SHARED_MEMORY)
    members = {
        f"{copy}-{name}{suffix}": content
        for copy in "abc"
        for name, image in files.items()
        for suffix, content in {".cls": b"1", "": image, ".json": b"{}"}.items()
    }
    shards = {"0.tar": tar_of(members), "1.tgz": tar_of(members, "w:gz"), "2.tar": tar_of(members)}
    write_files(Path("in"), shards)
    interrupted("in", thresholds="0,0,0")
    summary = job("in", thresholds="0,0,0")
    # The first group ended with its 32nd image, before that one's .json.
    assert summary.this_run.files == 3 * len(members) - (3 * 32 - 1)
    assert (summary.rows, summary.archives) == (len(members), 3)
    assert summary.skipped.counts == {"not an image": 2 * len(members)}
    for name, row in read_rows("out.jsonl").items():
        assert row["confidence"] == pytest.approx(scores[0, int(name[-6:-4])].max(), abs=1e-3)


def test_the_next_night_has_the_new_the_replaced_and_the_fixed(job, images, files, scores):
    first, second = files["00.png"], files["01.png"] + b"other"
    write_files(
        images, {"fixed.png": first[::-1], "deleted.png": b"", "a.tar": tar_of({"0": first})}
    )
    assert job("images", thresholds="0,0,0").failed == 2
    write_files(images, {"fixed.png": first, "new.png": first, "00.png": second})
    write_files(images, {"a.tar": tar_of({"0": first, "1": first})})
    (images / "deleted.png").unlink()
    (images / "02.png").unlink()
    summary = job("images", thresholds="0,0,0")
    assert (summary.this_run.files, summary.failed) == (4, 0)
    rows = read_rows("out.jsonl")
    assert {name[7:] for name in rows} == {*files, "fixed.png", "new.png", "a.tar/0", "a.tar/1"}
    assert rows["images/00.png"]["confidence"] == pytest.approx(scores[0, 1].max(), abs=1e-3)


def test_a_folder_that_cannot_be_listed_fails_until_it_can(job, images, files, monkeypatch):
    write_files(images / "closed", files)
    write_files(Path("other"), {"0.png": files["00.png"]})
    with monkeypatch.context() as patch:
        close_folder(patch, "closed")
        for source in ("images", "other", "images"):
            summary = job(source)
            assert summary.failures == {
                "images/closed": "cannot list images/closed: Permission denied"
            }
            assert summary.too_many_failed(0.5) == "1 of the folders could not be listed"
    summary = job("images")
    assert (summary.rows, summary.too_many_failed(0)) == (2 * len(files) + 1, None)


def test_the_journal_needs_nothing_newer_than_sqlite_3_34(job, interrupted, files, monkeypatch):
    statements, connect = [], sqlite3.connect

    def tracing(*arguments, **options):
        (database := connect(*arguments, **options)).set_trace_callback(statements.append)
        database.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 32766)
        return database

    monkeypatch.setattr(sqlite3, "connect", tracing)
    write_files(Path("in"), {"a.tgz": tar_of(files, "w:gz"), "b.png": files["00.png"]})
    interrupted("in")
    job("in")
    newer = re.compile(
        r"ON CONFLICT DO UPDATE|RETURNING|MATERIALIZED|DROP COLUMN|STRICT|->"
        r"|(RIGHT|FULL)( OUTER)? JOIN"
        r"|DISTINCT FROM|\b(concat|format|if|octet_length|string_agg|unhex|unixepoch)\(",
        re.IGNORECASE,
    )
    assert statements
    assert not [*filter(newer.search, statements)]


def test_files_that_were_left_and_are_gone_get_no_row(job, interrupted, images, files):
    write_files(Path("wrong"), files)
    Path("list.txt").write_text("\n".join(f"images/{name}" for name in files))
    interrupted("list.txt")
    (images / max(files)).unlink()
    Path("list.txt").write_text("\n".join(f"images/{name}" for name in sorted(files)[:-1]))
    summary = job("list.txt")
    assert (summary.rows, summary.failed) == (len(files) - 1, 0)
    interrupted("wrong", out="b.csv")
    assert job("images", out="b.csv").rows == 32 + len(files) - 1


def test_another_source_adds_its_rows_and_keeps_the_earlier_failures(job, files):
    write_files(Path(), {"monday/bad.png": b"", "tuesday/good.png": files["00.png"]})
    job("monday")
    for _ in range(2):
        job("tuesday")
        assert list(read_rows("out.jsonl")) == ["monday/bad.png", "tuesday/good.png"]


def test_a_file_is_the_same_however_it_is_spelt_or_moved(job, files, tmp_path, monkeypatch):
    write_files(Path("old/images"), files | {"a.tar": tar_of(files)})
    monkeypatch.chdir("old")
    rows = job("images").rows
    again = job(Path("images").absolute(), "./images/", "images/00.png")
    assert (again.rows, again.this_run.files) == (rows, 0)
    monkeypatch.chdir(shutil.copytree(Path.cwd(), tmp_path / "new", copy_function=shutil.copy))
    again = job("images")
    assert (again.rows, again.this_run.files) == (rows, 0)
    os.utime("images/a.tar", (1, 1))
    assert job(Path("images").absolute()).rows == rows


def test_a_damaged_match_of_a_pattern_leaves_no_row_once_it_is_removed(job, files):
    write_files(Path("shards"), {"a.tar": tar_of(files), "b.tar": b"junk"})
    assert job("shards/*.tar").failed == 1
    Path("shards/b.tar").unlink()
    again = job("shards/*.tar")
    assert (again.rows, again.failed) == (len(files), 0)


def test_one_output_never_mixes_two_models(job, interrupted, images, files, tagger):
    interrupted("images")
    for other in ({"thresholds": "0,0,0"}, {"folder": tagger.bundle}, {"top_k": 3}):
        with pytest.raises(DfbnetError, match="never mixes"):
            job("images", **other)
    job("images")
    before = Path("out.jsonl").read_bytes()
    with pytest.raises(DfbnetError, match="never mixes"):
        job("images", thresholds="0,0,0")
    assert Path("out.jsonl").read_bytes() == before
    Path("out.jsonl").unlink()
    assert job("images", thresholds="0,0,0").this_run.files == len(files)


def test_a_journal_that_is_in_use_or_damaged_is_named(job, images):
    with closing(Journal(Path("out.jsonl.progress"))), pytest.raises(DfbnetError, match="Another"):
        job("images")
    Path("out.jsonl.progress").write_text("words" * 100)
    with pytest.raises(DfbnetError, match="To start again"):
        job("images")


@pytest.mark.parametrize("damage", ["job SET record", "outcomes SET answer"])
def test_a_journal_with_a_damaged_row_is_named(job, images, damage):
    job("images")
    with closing(sqlite3.connect("out.jsonl.progress")) as database, database:
        database.execute(f"UPDATE {damage} = x'c1'")
    with pytest.raises(DfbnetError, match=r"out\.jsonl\.progress: .* It is damaged"):
        job("images")


def test_a_disk_that_fills_at_the_end_loses_nothing(job, images, files, monkeypatch):
    def on_a_full_disk(path, *rows):
        path.symlink_to("/dev/full")
        tables.writer_for("out.jsonl")(path, *rows)

    with monkeypatch.context() as patch:
        patch.setattr("dfbnet.engines.jobs.job.writer_for", lambda _: on_a_full_disk)
        with pytest.raises(DfbnetError, match=r"cannot write out\.jsonl: No space left"):
            job("images")
    summary = job("images")
    assert (summary.rows, summary.this_run.files) == (len(files), 0)
    assert sorted(map(str, Path().iterdir())) == ["images", "out.jsonl", "out.jsonl.progress"]


def test_two_folders_of_one_name_are_not_taken_for_each_other(job, files, monkeypatch):
    write_files(Path(), {"a/0.png": files["00.png"], "b/0.png": files["01.png"]})
    monkeypatch.chdir("a")
    job(".", out="../out.csv")
    monkeypatch.chdir("../b")
    with pytest.raises(DfbnetError, match=r"when \. was .*/a, and now it is .*/b"):
        job(".", out="../out.csv")


def test_a_shard_fails_as_a_share_of_the_shards_and_can_be_fixed(job, files):
    write_files(Path("in"), {"a.tar": tar_of(files | {"bad.png": b""}), "b.tar": b"junk"})
    assert job("in").too_many_failed(0.1) == "1 of 2 archives failed"
    write_files(Path("in"), {"a.tar": tar_of(files), "b.tar": tar_of({"0.png": files["00.png"]})})
    summary = job("in")
    assert (summary.too_many_failed(0), summary.this_run.files) == (None, 1)


def test_files_that_storage_never_gives_do_not_stop_the_next_run(job, files, monkeypatch):
    def read(url, _):
        if int(url.split("/")[-1]) % 2:
            raise ConnectionError
        return files["00.png"]

    monkeypatch.setattr(storage, "read_url", read)
    Path("list.txt").write_text("".join(f"memory://a/{n}\n" for n in range(300)))
    assert job("list.txt").failed == job("list.txt").failed == 150


def test_a_typo_in_a_url_fails_its_own_line(job, images):
    Path("list.txt").write_text("s4://a/b.png\ns4://a/b.tar\nimages/00.png")
    summary = job("list.txt")
    assert (summary.rows, summary.failed) == (3, 2)
