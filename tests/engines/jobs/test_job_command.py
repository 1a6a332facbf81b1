"""`classify --out` as a command: its exit status, its errors, a kill, and Ray."""

import json
import resource
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.jobs import tables
from helpers import SCRIPTS, reference_answer, run
from stored_images import classify, read_rows, tar_of, write_files


@pytest.mark.slow
def test_a_disk_that_fills_on_the_way_and_a_kill_leave_one_row_each(bundle, files):
    names = [f"{copy}-{name}" for copy in range(200) for name in files]
    write_files(Path("images"), {name: files[name[-6:]] for name in names})
    job = ("images", "--bundle", bundle, "--out", "out.csv", "--decoders", 1)
    command = [SCRIPTS / "dfbnet", "classify", *map(str, job)]

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    full = subprocess.run(command, preexec_fn=fill_the_disk, capture_output=True, check=False)
    assert (full.returncode, b"cannot keep progress" in full.stderr) == (1, True), full.stderr
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        log = Path("out.csv.progress-wal")
        while process.poll() is None:
            time.sleep(0.005)
            with suppress(FileNotFoundError):
                if log.stat().st_size > 1_000_000:
                    process.kill()
    assert process.returncode == -signal.SIGKILL
    classify(*job)
    assert set(read_rows("out.csv")) == {f"images/{name}" for name in names}


@pytest.mark.slow
def test_the_exit_status_follows_the_share_that_failed(bundle, images, files):
    (images / "bad.png").write_text("words")
    job = ("images", "--bundle", bundle, "--out", "out.csv", "--device", "cpu,cpu")
    done = run("dfbnet", "classify", *job, status=1)
    assert "Failed: 1.\n  images/bad.png: not an image" in done.stdout
    assert f"1 of {len(files) + 1} files failed" in done.stderr
    summary = classify(*job, "--max-failed", 0.05)
    assert summary["version"] == Bundle.open(bundle).manifest.version
    summary = classify(*job[:3], "--out", "full.csv", "--main-only", "--max-failed", 0.05)
    assert (summary["exit_ratios"], summary["compute_saved"]) == ([0, 0, 1, 0], None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("images", "--out", "a.xlsx"), "must end in .csv, .jsonl or .parquet"),
        (("images", "--out", "theirs.csv"), "cannot be resumed"),
        (("images", "--ray"), "need --out"),
        (("images", "--max-failed", "5"), "a share from 0 to 1"),
        (("empty", "--out", "a.csv"), "empty holds no images"),
        (("nothing://x", "--out", "a.csv"), "cannot use nothing://x"),
    ],
)
def test_mistakes_are_named(bundle, images, options, cause):
    write_files(Path(), {"theirs.csv": b"a,b", "empty/notes.txt": b""})
    assert cause in run("dfbnet", "classify", *options, "--bundle", bundle, status=1).stderr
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
def test_ray_finishes_with_one_row_each_after_losing_a_node(bundle, files, scores, monkeypatch):
    # By default Ray takes 15 s or more to give up on a node.
    monkeypatch.setenv("RAY_health_check_period_ms", "200")
    write_files(
        Path("images"), {f"{n:02}/{name}": files[name] for n in range(40) for name in files}
    )
    options = ("--data", "images", "--out", "out.jsonl")
    done = run("benchmarks/batch_jobs.py", "lost-node", bundle, *options)
    report = json.loads(done.stdout)
    assert report["with_exactly_one_row"] == report["summary"]["rows"] == 40 * len(files)
    assert "on 2 actors" in done.stderr
    thresholds = Bundle.open(bundle).manifest.thresholds
    for url, row in read_rows("out.jsonl").items():
        *_, expected = reference_answer(scores[:, int(url.split("/")[-1]) % len(files)], thresholds)
        assert row["confidence"] == pytest.approx(expected.max(), abs=1e-3)
