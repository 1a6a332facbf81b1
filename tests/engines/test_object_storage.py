"""Jobs and samples against a real S3 server, with paged listings and failing reads."""

import json
import signal
import subprocess
import threading
from collections import Counter
from urllib.parse import unquote

import pytest

from helpers import SCRIPTS, encode, eventually, run
from stored_images import classify, read_rows, s3_bucket, tar_of

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with s3_bucket(monkeypatch, page=7) as running:
        yield running


@pytest.fixture(scope="module")
def files(pixels):
    return {f"{number:02}.png": encode(image) for number, image in enumerate(pixels)}


@pytest.fixture
def job(bundle, bucket, files):
    bucket.put({f"photos/{name}": content for name, content in files.items()})
    return ("s3://bucket/photos", "--bundle", bundle, "--main-only", "--decoders", 1)


def test_reads_that_fail_are_tried_again_and_then_left_to_the_next_run(bucket, job, files, scores):
    image = files["00.png"]
    odd = {"a::b +é/no suffix": image, "folder/": b"", "empty": b"", "0.json": b"{}"}
    odd["shard.tar"] = tar_of({"0.png": image})
    bucket.put(
        {f"photos/{key}": content for key, content in odd.items()} | {"photos-2/a.png": image}
    )
    faults = {"01.png": [503], "02.png": ["cut"], "03.png": [500] * 99, "04.png": [403] * 99}
    bucket.fault = lambda _, path, __: (faults.get(path[-6:]) or [None]).pop()
    bucket.requests.clear()
    summary = classify(*job, "--out", "out.parquet", status=1)
    assert sum("continuation-token" in query for *_, query in bucket.requests) >= len(files) // 7
    assert not any(method == "HEAD" and path.endswith("png") for method, path, _ in bucket.requests)
    assert list(summary["failures"]) == [f"s3://bucket/photos/0{n}.png" for n in (3, 4)]
    assert summary["skipped"]["counts"] == {"not an image": 2}
    assert "0.json" not in bucket.reads("photos/")

    faults.clear()
    bucket.put({"photos/new.png": image})
    classify(*job, "--out", "out.parquet")
    assert sorted(bucket.reads("photos/")) == ["03.png", "04.png", "new.png"]
    rows = {name.split("/", 4)[-1]: row for name, row in read_rows("out.parquet").items()}
    assert set(rows) == {*files, "a::b +é/no suffix", "shard.tar/0.png", "new.png"}
    assert [rows[name]["confidence"] for name in files] == pytest.approx(scores[2].max(1), abs=1e-3)


def test_one_decoder_has_a_whole_group_of_reads_under_way(bucket, job):
    together, met = threading.Barrier(32), []

    def wait_for_the_others(method, path, _):
        if method == "GET" and path.endswith(".png") and not met:
            met.append(together.wait(30))

    bucket.fault = wait_for_the_others
    classify(*job, "--out", "out.csv")
    assert len(met) == 32


def test_a_listing_that_fails_gives_no_output_that_seems_whole(bucket, job, files, tmp_path):
    bucket.fault = lambda _, __, query: 500 if "continuation-token" in query else None
    done = run("dfbnet", "classify", *job, "--out", "out.csv", status=1)
    assert "cannot list s3://bucket/photos" in done.stderr
    assert not (tmp_path / "out.csv").exists()
    bucket.fault = lambda *_: None
    assert classify(*job, "--out", "out.csv")["rows"] == len(files)


def test_an_outage_stops_the_job(bucket, job, tmp_path):
    (tmp_path / "list.txt").write_text("".join(f"s3://bucket/{n}.png\n" for n in range(5000)))
    bucket.fault = lambda *_: 500
    done = run("dfbnet", "classify", "list.txt", *job[1:], "--out", "out.csv", status=1)
    assert "storage has failed 100 reads in a row" in done.stderr
    assert len(set(bucket.reads(""))) < 500


def test_another_machine_resumes_from_the_bucket(bucket, job, files, tmp_path, monkeypatch):
    bucket.put({f"photos/{copy}{name}": files[name] for copy in "abcd" for name in files})
    job, reads, release = (*job, "--out", "s3://bucket/out/labels.jsonl"), [], threading.Event()

    def stall_near_the_end(method, path, _):
        if method == "GET" and path.endswith(".png"):
            reads.append(path)
            if len(reads) > 5 * 32:
                release.wait(60)

    bucket.fault = stall_near_the_end
    with subprocess.Popen([SCRIPTS / "dfbnet", "classify", *map(str, job)]) as process:
        eventually(lambda: len(reads) > 5 * 32)
        process.terminate()
    release.set()
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())
    summary = classify(*job)
    assert summary["this_run"]["files"] < summary["rows"] == 5 * len(files)
    lines = bucket.get("out/labels.jsonl").splitlines()
    assert Counter(Counter(json.loads(line)["file"] for line in lines).values()) == {1: len(lines)}


def test_evaluate_and_calibrate_fetch_a_sample_once(bucket, files, scores, own_bundle):
    labels = scores[2].argmax(1)
    keys = [f"class {label}/{name}" for label, name in zip(labels, files, strict=True)]
    bucket.put({f"test/{key}": content for key, content in zip(keys, files.values(), strict=True)})
    bucket.put({"shards/0.tar.gz": tar_of(dict(zip(keys, files.values(), strict=True)), "w:gz")})
    options = (own_bundle, "--thresholds", "1,1,0", "--max-images", 20, "--json")
    report = json.loads(run("dfbnet", "evaluate", "--data", "s3://bucket/test", *options).stdout)
    assert (report["images"], report["main_error"], len(bucket.reads("test/"))) == (20, 0, 20)

    options = (
        own_bundle,
        "--data",
        "s3://bucket/shards/*.gz",
        "--max-disagreement",
        0.99,
        "--json",
    )
    assert json.loads(run("dfbnet", "calibrate", *options).stdout)["images"] == len(files)
    bucket.fault = lambda method, path, _: 500 if method == "GET" and "tar" in path else None
    assert "could bias the sample" in run("dfbnet", "calibrate", *options, status=1).stderr


def test_credentials_that_expire_stop_a_sample_or_a_pattern(bucket, job, bundle, tmp_path):
    bucket.put({"photos/empty.png": b"", "shards/a/0.tar": b"", "shards/b/0.tar": b""})
    (tmp_path / "list.txt").write_text("s3://bucket/photos/empty.png\ns3://bucket/photos/00.png")
    assert "Skipped 1 of 2" in run("dfbnet", "evaluate", bundle, "--data", "list.txt").stderr
    bucket.fault = lambda _, path, query: (
        403 if "07.png" in path or "shards/b" in unquote(query) else None
    )
    done = run("dfbnet", "evaluate", bundle, "--data", job[0], status=1)
    assert "07.png: AccessDenied. Skipping it could bias" in done.stderr
    done = run("dfbnet", "classify", "s3://bucket/shards/*/*.tar", "--bundle", bundle, status=1)
    assert "AccessDenied" in done.stderr


def test_a_bucket_that_is_absent_or_closed_is_named(bucket, job):
    assert "does not exist" in run("dfbnet", "classify", "s3://absent/x", status=2).stderr
    bucket.fault = lambda method, *_: 403 if method == "PUT" else None
    done = run("dfbnet", "classify", *job, "--out", "s3://bucket/a.csv", status=1)
    assert "cannot write s3://bucket/a.csv.progress: AccessDenied" in done.stderr
    assert not bucket.reads("photos/")
