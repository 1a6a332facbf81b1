"""`classify --out`: its rows, its summary, and going on after any interruption."""

import gzip
import json
import os
import re
import resource
import shutil
import signal
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from dfbnet.engines import DfbnetError, storage
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.images.decoder_processes import HAS_SHARED_MEMORY
from dfbnet.engines.jobs import tables
from dfbnet.engines.jobs.backlog import Backlog
from dfbnet.engines.jobs.destination import Destination
from dfbnet.engines.jobs.job import run_job
from dfbnet.engines.jobs.journal import Journal
from dfbnet.engines.jobs.labeller import LabelSettings
from dfbnet.engines.jobs.local_labeller import LocalLabeller
from dfbnet.engines.model import Model
from dfbnet.engines.runtime import image_stream
from dfbnet.engines.sources.listing import find_sources
from helpers import SCRIPTS, add_flag, encode, reference_answer, run
from stored_images import classify, close_folder, read_rows, tar_of, web_site, write_files
from support.local_ray import local_ray

MIXED = (0.45, 0.4, 0.5)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def files(pixels):
    return {f"{number:02}.png": encode(image) for number, image in enumerate(pixels)}


@pytest.fixture
def photos(tmp_path, files):
    return write_files(Path("photos"), files)


@pytest.fixture
def job(bundle, known_costs, monkeypatch):
    """Runs one in this process, and on threads, which start sooner."""
    monkeypatch.setattr(image_stream, "HAS_SHARED_MEMORY", False)

    def start(*names, out="out.jsonl", folder=bundle, thresholds=MIXED, top_k=2, audit_rate=0):
        model = Model.load(folder, device="cpu", thresholds=thresholds)
        manifest = model.bundle.manifest.model_copy(update={"thresholds": model.thresholds})
        settings = LabelSettings(top_k, audit_rate, decoders=None, is_remote=False)
        sources = [source for name in names for source in find_sources(name)]
        with closing(LocalLabeller(model, (), settings)) as labeller:
            layout = tables.Layout(manifest, manifest.version, top_k)
            return run_job(sources, Destination.at(out), layout, labeller)

    return start


@pytest.fixture
def interrupted(job, monkeypatch):
    """Runs a job until its first group of files is done."""

    def start(*names, **options):
        finish = Backlog.finish

        def and_stop(backlog, outcomes):
            finish(backlog, outcomes)
            backlog.wait_for_listing(60)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Backlog, "finish", and_stop)
            job(*names, **options)

    return start


@pytest.mark.parametrize("out", ["a.csv", "a.jsonl", "new/a.parquet"])
def test_rows_are_what_the_rule_gives(job, photos, scores, out):
    (photos / "bad.jpg").write_text("words")
    summary = job("photos", out=out)
    rows = read_rows(out)
    assert list(rows) == sorted(rows)
    bad = rows.pop("photos/bad.jpg")
    assert bad["error"].startswith("not an image") and not bad["label"]
    for row, own in zip(rows.values(), scores.swapaxes(0, 1), strict=True):
        number, fused, expected = reference_answer(own, MIXED)
        assert (int(row["exit"]), str(row["fused"])) == (number, str(fused))
        assert (row["label"], row["version"]) == (f"class {expected.argmax()}", summary.version)
        assert float(row["confidence"]) == pytest.approx(expected.max(), abs=1e-3)
        top = json.loads(row["top"]) if out.endswith("csv") else row["top"]
        assert [item["class_id"] for item in top] == np.argsort(-expected)[:2].tolist()
        assert not row["error"]
    assert summary.classes == Counter(row["label"] for row in rows.values())
    assert (summary.rows, summary.failed) == (len(rows) + 1, 1)


@pytest.mark.parametrize("out", ["a.jsonl", "a.parquet"])
def test_a_tagger_has_its_tags(job, photos, tagger, out):
    summary = job("photos", out=out, folder=tagger.bundle, thresholds="1,1,0")
    found = [{tag["class_id"] for tag in row["tags"]} for row in read_rows(out).values()]
    assert found == [set(np.flatnonzero(row)) for row in tagger.raised[2]]
    assert sum(summary.tags.values()) == tagger.raised[2].sum()


def test_every_file_has_a_row_or_is_counted(job, files):
    image = files["00.png"]
    loose = {"no suffix": image, "notes.txt": b"", "README": b"words", ".hidden.png": image}
    shards = {"a.tar": tar_of({"0.png": image, "0.cls": b"1", "1.jpg": b""}), "b.tar": b"junk"}
    write_files(Path("in"), loose | shards)
    Path("list.txt").write_text("in/no suffix\ngone.png\nin\ngone.png")
    summary = job("in", "list.txt")
    assert {name: bool(row["error"]) for name, row in read_rows("out.jsonl").items()} == {
        "gone.png": True,
        "in/a.tar/0.png": False,
        "in/a.tar/1.jpg": True,
        "in/b.tar": True,
        "in/no suffix": False,
    }
    assert summary.skipped.counts == {"not an image": 3, "hidden": 1, "a folder": 1}
    assert "1 (hidden, such as in/.hidden.png)" in str(summary)


def test_names_stay_text(job, files):
    names = [
        "=1+1.png",
        '@a,"b".png',
        "two\nlines.png",
        "1\u202fPM é.png",
        os.fsdecode(b"\xe9.png"),
    ]
    write_files(Path(), dict.fromkeys(names, files["00.png"]))
    for out in ("a.csv", "a.jsonl", "a.parquet"):
        job(".", out=out)
    exact = {*names[:-1], r"\xe9.png"}
    assert set(read_rows("a.jsonl")) == set(read_rows("a.parquet")) == exact
    in_csv = {"'=1+1.png", '\'@a,"b".png', r"two\nlines.png", names[3], r"\xe9.png"}
    assert set(read_rows("a.csv")) == in_csv


def test_audits_find_the_changed_answers_and_are_paid_for(job, photos, scores, own_bundle):
    early, _, full = scores
    changed = int((early.argmax(1) != full.argmax(1)).sum())
    summary = job("photos", thresholds="0,0,0", audit_rate=1)
    assert (summary.changed.found, summary.changed.audited) == (changed, len(full))
    assert summary.changed.interval == pytest.approx(binomtest(changed, len(full)).proportion_ci())
    # By `known_costs`, the first exit costs 0.2 of the full model, and the last 1.1.
    assert summary.compute_saved == pytest.approx(-0.1)
    summary = job("photos", out="b.csv", thresholds="0,0,0")
    assert (summary.compute_saved, summary.changed) == (pytest.approx(0.8), None)

    add_flag(own_bundle, 0, above := float(np.median(full[:, 0])))
    lost = int(((full[:, 0] > above) & ~(early[:, 0] > above)).sum())
    summary = job("photos", out="c.csv", folder=own_bundle, thresholds="0,0,0", audit_rate=1)
    assert summary.changed.lost_a_flag == lost > 0


@pytest.mark.parametrize("source", ["photos", "shard.tar.gz", "list.txt"])
def test_a_job_goes_on_with_what_is_left(job, interrupted, files, source):
    many = {f"{copy}-{name}": content for copy in "abc" for name, content in files.items()}
    write_files(Path("photos"), many)
    Path("shard.tar.gz").write_bytes(tar_of(many, "w:gz"))
    Path("list.txt").write_text("\n".join(f"photos/{name}" for name in many))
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
    samples = {
        f"{copy}-{name}{suffix}": content
        for copy in "abc"
        for name, image in files.items()
        for suffix, content in {".cls": b"1", "": image, ".json": b"{}"}.items()
    }
    shards = {"0.tar": tar_of(samples), "1.tgz": tar_of(samples, "w:gz"), "2.tar": tar_of(samples)}
    write_files(Path("in"), shards)
    interrupted("in", thresholds="0,0,0")
    summary = job("in", thresholds="0,0,0")
    # The first group ended with its 32nd image, before that one's .json.
    assert summary.this_run.files == 3 * len(samples) - (3 * 32 - 1)
    assert (summary.rows, summary.archives) == (len(samples), 3)
    assert summary.skipped.counts == {"not an image": 2 * len(samples)}
    for name, row in read_rows("out.jsonl").items():
        assert row["confidence"] == pytest.approx(scores[0, int(name[-6:-4])].max(), abs=1e-3)


def test_the_next_night_has_the_new_the_replaced_and_the_mended(job, photos, files, scores):
    first, second = files["00.png"], files["01.png"] + b"other"
    write_files(
        photos, {"mended.png": first[::-1], "deleted.png": b"", "a.tar": tar_of({"0": first})}
    )
    assert job("photos", thresholds="0,0,0").failed == 2
    write_files(photos, {"mended.png": first, "new.png": first, "00.png": second})
    write_files(photos, {"a.tar": tar_of({"0": first, "1": first})})
    (photos / "deleted.png").unlink()
    (photos / "02.png").unlink()
    summary = job("photos", thresholds="0,0,0")
    assert (summary.this_run.files, summary.failed) == (4, 0)
    rows = read_rows("out.jsonl")
    assert {name[7:] for name in rows} == {*files, "mended.png", "new.png", "a.tar/0", "a.tar/1"}
    assert rows["photos/00.png"]["confidence"] == pytest.approx(scores[0, 1].max(), abs=1e-3)


def confidences():
    return {name: row["confidence"] for name, row in read_rows("out.jsonl").items()}


@pytest.fixture(scope="module")
def twins(files, scores):
    """Two photos of one size, and what the first exit says of each."""
    size, sure = max(map(len, files.values())), scores[0].max(1)
    contents = [content.ljust(size, b"x") for content in files.values()]
    return [(contents[n], pytest.approx(sure[n], abs=1e-3)) for n in (sure.argmin(), sure.argmax())]


@pytest.mark.parametrize("in_processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_photo_that_is_replaced_at_the_same_size_and_time_is_labelled_again(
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


@pytest.fixture
def rejected(twins):
    """A shard whose members are all the first twin; and it with the second in place of some."""
    members = {f"{number:02}.png": twins[0][0] for number in range(70)}
    good = gzip.compress(tar_of(members), 0)
    other = dict.fromkeys(["00.png", "extra.png"], twins[1][0])
    return good, gzip.compress(tar_of(other | members | other), 0)[:-8] + good[-8:]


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
@pytest.mark.parametrize("options", [("--json",), ("--out", "out.jsonl", "--ray")])
def test_a_bad_checksum_leaves_no_label_without_a_journal_or_on_ray(bundle, rejected, options):
    write_files(Path("in"), {"a.tgz": rejected[1], "b.tgz": rejected[0]})
    with local_ray() as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        done = run(
            "dfbnet", "classify", "in", "--bundle", bundle, "--device", "cpu", *options, status=1
        )
    rows = (
        read_rows("out.jsonl").values()
        if "--ray" in options
        else json.loads(done.stdout)["results"]
    )
    assert [(row["file"], bool(row.get("error"))) for row in rows] == [
        ("in/a.tgz", True),
        *((f"in/b.tgz/{number:02}.png", False) for number in range(70)),
    ]


def test_a_folder_that_cannot_be_listed_fails_until_it_can(job, photos, files, monkeypatch):
    write_files(photos / "closed", files)
    write_files(Path("other"), {"0.png": files["00.png"]})
    with monkeypatch.context() as patch:
        close_folder(patch, "closed")
        for source in ("photos", "other", "photos"):
            summary = job(source)
            assert summary.failures == {
                "photos/closed": "cannot list photos/closed: Permission denied"
            }
            assert summary.too_many_failed(0.5) == "1 of the folders could not be listed"
    summary = job("photos")
    assert (summary.rows, summary.too_many_failed(0)) == (2 * len(files) + 1, None)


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


def test_files_that_were_left_and_are_gone_get_no_row(job, interrupted, photos, files):
    write_files(Path("wrong"), files)
    Path("list.txt").write_text("\n".join(f"photos/{name}" for name in files))
    interrupted("list.txt")
    (photos / max(files)).unlink()
    Path("list.txt").write_text("\n".join(f"photos/{name}" for name in sorted(files)[:-1]))
    summary = job("list.txt")
    assert (summary.rows, summary.failed) == (len(files) - 1, 0)
    interrupted("wrong", out="b.csv")
    assert job("photos", out="b.csv").rows == 32 + len(files) - 1


def test_another_source_adds_its_rows_and_keeps_the_earlier_failures(job, files):
    write_files(Path(), {"monday/bad.png": b"", "tuesday/good.png": files["00.png"]})
    job("monday")
    for _ in range(2):
        job("tuesday")
        assert list(read_rows("out.jsonl")) == ["monday/bad.png", "tuesday/good.png"]


def test_a_file_is_the_same_however_it_is_spelt_or_moved(job, files, tmp_path, monkeypatch):
    write_files(Path("old/photos"), files | {"a.tar": tar_of(files)})
    monkeypatch.chdir("old")
    rows = job("photos").rows
    again = job(Path("photos").absolute(), "./photos/", "photos/00.png")
    assert (again.rows, again.this_run.files) == (rows, 0)
    monkeypatch.chdir(shutil.copytree(Path.cwd(), tmp_path / "new", copy_function=shutil.copy))
    again = job("photos")
    assert (again.rows, again.this_run.files) == (rows, 0)
    os.utime("photos/a.tar", (1, 1))
    assert job(Path("photos").absolute()).rows == rows


def test_a_damaged_match_of_a_pattern_leaves_no_row_once_it_is_removed(job, files):
    write_files(Path("shards"), {"a.tar": tar_of(files), "b.tar": b"junk"})
    assert job("shards/*.tar").failed == 1
    Path("shards/b.tar").unlink()
    again = job("shards/*.tar")
    assert (again.rows, again.failed) == (len(files), 0)


def test_one_output_never_mixes_two_models(job, interrupted, photos, files, tagger):
    interrupted("photos")
    for other in ({"thresholds": "0,0,0"}, {"folder": tagger.bundle}, {"top_k": 3}):
        with pytest.raises(DfbnetError, match="never mixes"):
            job("photos", **other)
    job("photos")
    before = Path("out.jsonl").read_bytes()
    with pytest.raises(DfbnetError, match="never mixes"):
        job("photos", thresholds="0,0,0")
    assert Path("out.jsonl").read_bytes() == before
    Path("out.jsonl").unlink()
    assert job("photos", thresholds="0,0,0").this_run.files == len(files)


def test_a_journal_that_is_in_use_or_damaged_is_named(job, photos):
    with closing(Journal(Path("out.jsonl.progress"))), pytest.raises(DfbnetError, match="Another"):
        job("photos")
    Path("out.jsonl.progress").write_text("words" * 100)
    with pytest.raises(DfbnetError, match="To start again"):
        job("photos")


@pytest.mark.parametrize("damage", ["job SET record", "outcomes SET answer"])
def test_a_journal_with_a_damaged_row_is_named(job, photos, damage):
    job("photos")
    with closing(sqlite3.connect("out.jsonl.progress")) as database, database:
        database.execute(f"UPDATE {damage} = x'c1'")
    with pytest.raises(DfbnetError, match=r"out\.jsonl\.progress: .* It is damaged"):
        job("photos")


def test_a_disk_that_fills_at_the_end_loses_nothing(job, photos, files, monkeypatch):
    def on_a_full_disk(path, *rows):
        path.symlink_to("/dev/full")
        tables.writer_for("out.jsonl")(path, *rows)

    with monkeypatch.context() as patch:
        patch.setattr("dfbnet.engines.jobs.job.writer_for", lambda _: on_a_full_disk)
        with pytest.raises(DfbnetError, match=r"cannot write out\.jsonl: No space left"):
            job("photos")
    summary = job("photos")
    assert (summary.rows, summary.this_run.files) == (len(files), 0)
    assert sorted(map(str, Path().iterdir())) == ["out.jsonl", "out.jsonl.progress", "photos"]


def test_two_folders_of_one_name_are_not_taken_for_each_other(job, files, monkeypatch):
    write_files(Path(), {"a/0.png": files["00.png"], "b/0.png": files["01.png"]})
    monkeypatch.chdir("a")
    job(".", out="../out.csv")
    monkeypatch.chdir("../b")
    with pytest.raises(DfbnetError, match=r"when \. was .*/a, and now it is .*/b"):
        job(".", out="../out.csv")


def test_a_shard_fails_as_a_share_of_the_shards_and_can_be_mended(job, files):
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


def test_a_slip_in_a_url_fails_its_own_line(job, photos):
    Path("list.txt").write_text("s4://a/b.png\ns4://a/b.tar\nphotos/00.png")
    summary = job("list.txt")
    assert (summary.rows, summary.failed) == (3, 2)


@pytest.mark.slow
def test_a_disk_that_fills_on_the_way_and_a_kill_leave_one_row_each(bundle, files):
    names = [f"{copy}-{name}" for copy in range(200) for name in files]
    write_files(Path("photos"), {name: files[name[-6:]] for name in names})
    job = ("photos", "--bundle", bundle, "--out", "out.csv", "--decoders", 1)
    command = [SCRIPTS / "dfbnet", "classify", *map(str, job)]

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    full = subprocess.run(command, preexec_fn=fill_the_disk, capture_output=True, check=False)
    assert (full.returncode, b"cannot keep progress" in full.stderr) == (1, True), full.stderr
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        log = Path("out.csv.progress-wal")
        while process.poll() is None:
            with suppress(FileNotFoundError):
                if log.stat().st_size > 1_000_000:
                    process.kill()
    assert process.returncode == -signal.SIGKILL
    classify(*job)
    assert set(read_rows("out.csv")) == {f"photos/{name}" for name in names}


@pytest.mark.slow
def test_the_exit_status_follows_the_share_that_failed(bundle, photos, files):
    (photos / "bad.png").write_text("words")
    job = ("photos", "--bundle", bundle, "--out", "out.csv", "--device", "cpu,cpu")
    done = run("dfbnet", "classify", *job, status=1)
    assert "Failed: 1.\n  photos/bad.png: not an image" in done.stdout
    assert f"1 of {len(files) + 1} files failed" in done.stderr
    summary = classify(*job, "--max-failed", 0.05)
    assert summary["version"] == Bundle.open(bundle).manifest.version
    summary = classify(*job[:3], "--out", "main.csv", "--main-only", "--max-failed", 0.05)
    assert (summary["exit_ratios"], summary["compute_saved"]) == ([0, 0, 1, 0], None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("photos", "--out", "a.xlsx"), "must end in .csv, .jsonl or .parquet"),
        (("photos", "--out", "theirs.csv"), "cannot be continued"),
        (("photos", "--ray"), "need --out"),
        (("photos", "--max-failed", "5"), "a share from 0 to 1"),
        (("empty", "--out", "a.csv"), "empty holds no images"),
        (("nothing://x", "--out", "a.csv"), "cannot use nothing://x"),
    ],
)
def test_mistakes_are_named(bundle, photos, flags, cause):
    write_files(Path(), {"theirs.csv": b"a,b", "empty/notes.txt": b""})
    assert cause in run("dfbnet", "classify", *flags, "--bundle", bundle, status=1).stderr
    assert (Path("theirs.csv").read_text(), Path("a.csv").exists()) == ("a,b", False)


def test_parquet_names_its_extra(monkeypatch):
    monkeypatch.setattr(tables, "find_spec", lambda _: None)
    with pytest.raises(DfbnetError, match=r"pip install '\.\[parquet\]'"):
        tables.writer_for("a.parquet")


@pytest.mark.slow
def test_without_out_the_same_sources_are_printed(bundle, files):
    image = files["00.png"]
    write_files(Path(), {"in/a": image, "in/b.txt": b"", "s.tar": tar_of({"0.png": image})})
    Path("list.txt").write_text("in/a")
    done = run("dfbnet", "classify", "in", "s.tar", "list.txt", "--bundle", bundle)
    printed = [line.split("\t")[0] for line in done.stdout.splitlines()]
    assert printed == ["in/a", "s.tar/0.png", "in/a"]
    assert "Skipped: 1 (not an image, such as in/b.txt)" in done.stderr
    assert "does not exist" in run("dfbnet", "classify", "absent.png", status=2).stderr


@pytest.mark.slow
def test_ray_finishes_with_one_row_each_after_losing_a_node(bundle, files, scores):
    write_files(
        Path("photos"), {f"{n:02}/{name}": files[name] for n in range(40) for name in files}
    )
    done = run("benchmarks/lost_node.py", bundle, "--data", "photos", "--out", "out.jsonl")
    report = json.loads(done.stdout)
    assert report["with_exactly_one_row"] == report["summary"]["rows"] == 40 * len(files)
    assert "on 2 actors" in done.stderr
    thresholds = Bundle.open(bundle).manifest.thresholds
    for url, row in read_rows("out.jsonl").items():
        *_, expected = reference_answer(scores[:, int(url.split("/")[-1]) % len(files)], thresholds)
        assert row["confidence"] == pytest.approx(expected.max(), abs=1e-3)
