"""`classify --out` on files that were replaced between runs, and on archives with checksums."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from dfbnet.engines.images.decoder_processes import HAS_SHARED_MEMORY
from dfbnet.engines.runtime import image_stream
from dfbnet.engines.sources.listing import find_sources
from helpers import run
from stored_images import read_rows, tar_of, web_site, write_files


def confidences():
    return {name: row["confidence"] for name, row in read_rows("out.jsonl").items()}


@pytest.mark.parametrize("in_processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_image_that_is_replaced_at_the_same_size_and_time_is_labelled_again(
    job, twins, monkeypatch, in_processes
):
    monkeypatch.setattr(image_stream, "HAS_SHARED_MEMORY", in_processes and HAS_SHARED_MEMORY)
    for run_number, (content, confidence) in enumerate(twins):
        same = twins[0][0]
        loose = {"a.png": content, "b.png": same, "c.png": same + b"x"}
        write_files(Path("in"), loose | {"d.tar": tar_of(loose)})
        for path in Path("in").iterdir():
            os.utime(path, (0, 0))
        assert job("in", thresholds="0,0,0").this_run.files == (2 if run_number else 6)
        assert confidences()["in/a.png"] == confidence
        assert confidences()["in/d.tar/a.png"] == confidence


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_the_last_member_of_a_name_holds_in_every_run(job, twins, mode):
    (old, _), (new, confidence) = twins
    for padding in (b"x", b"x", b""):
        write_files(Path(), {"a.tar": tar_of({"0.png": old + padding, "./0.png": new}, mode)})
        job("a.tar", thresholds="0,0,0")
        assert confidences() == {"a.tar/0.png": confidence}


def test_a_bad_checksum_leaves_no_label_in_any_run(job, interrupted, twins, rejected):
    write_files(Path(), {"in/a.tgz": rejected[1], "other/0.png": twins[0][0]})
    interrupted("in", thresholds="0,0,0")
    for source in ("in", "other"):
        summary = job(source, thresholds="0,0,0")
        assert "incorrect data check" in summary.failures["in/a.tgz"]
        assert [name for name in confidences() if name.startswith("in")] == ["in/a.tgz"]


def test_rows_that_await_a_checksum_are_written_only_once_it_holds(
    job, interrupted, twins, rejected
):
    good, bad = rejected
    write_files(Path(), {"in/a.tgz": bad, "other/0.png": twins[0][0]})
    interrupted("in", out="left.jsonl", thresholds="0,0,0")
    job("other", out="left.jsonl", thresholds="0,0,0")
    assert list(read_rows("left.jsonl")) == ["in/a.tgz", "other/0.png"]

    interrupted("in", thresholds="0,0,0")
    write_files(Path(), {"in/a.tgz": good})
    assert job("in", thresholds="0,0,0").this_run.files == 70 - 30
    assert list(confidences().values()) == [twins[0][1]] * 70
    # Those that were verified stay, whatever becomes of their shard.
    write_files(Path(), {"in/a.tgz": good[:-4]})
    assert job("in", thresholds="0,0,0").rows == 70 + 1


def test_a_shard_that_the_last_release_took_for_whole_is_read_again(job, twins, rejected):
    write_files(Path("in"), {"a.tgz": rejected[0], "b.tgz": rejected[0], "c.png": twins[0][0]})
    job("in")
    write_files(Path("in"), {"a.tgz": rejected[1]})
    stamp = next(file.stamp for file in find_sources("in/a.tgz")[0].files())
    with closing(sqlite3.connect("out.jsonl.progress")) as database, database:
        database.execute("UPDATE files SET stamp = size || iif(run, '', ' 0') WHERE kind = 'image'")
        database.execute("UPDATE files SET stamp = ? WHERE name = ?", [stamp, b"in/a.tgz"])
        database.execute("PRAGMA user_version = 1")
    summary = job("in")
    assert (list(summary.failures), summary.rows, summary.this_run.files) == (["in/a.tgz"], 72, 1)


@pytest.mark.slow
def test_a_bad_checksum_leaves_no_label_without_a_journal(bundle, rejected):
    write_files(Path("in"), {"a.tgz": rejected[1], "b.tgz": rejected[0]})
    done = run(
        "dfbnet", "classify", "in", "--bundle", bundle, "--device", "cpu", "--json", status=1
    )
    rows = json.loads(done.stdout)["results"]
    assert [(row["file"], bool(row.get("error"))) for row in rows] == [
        ("in/a.tgz", True),
        *((f"in/b.tgz/{number:02}.png", False) for number in range(70)),
    ]


def test_a_signed_shard_is_checked_in_every_run_and_its_signature_is_not_shown(job, twins):
    with web_site() as site:
        Path("list.txt").write_text(url := f"{site.url}/a.tar?sig=secret")
        for content, confidence in twins:
            site.files["/a.tar?sig=secret"] = tar_of({"0.png": content, "0.cls": b""})
            assert "secret" not in job("list.txt", thresholds="0,0,0").model_dump_json()
            assert confidences() == {f"{url}/0.png": confidence}
        site.faults += [(403, {})] * 9
        summary = job("list.txt", thresholds="0,0,0")
    assert "403 Forbidden" in str(summary)
    assert "secret" not in summary.model_dump_json()
