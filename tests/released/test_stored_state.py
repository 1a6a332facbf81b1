"""A job, a sample and an error budget that release 5f0f3d1 left behind go on where they stopped."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import cache_folder
from dfbnet.engines.learning.messages import LearnerConfig
from dfbnet.engines.learning.traffic_folder import TrafficFolder, unpack_scores
from dfbnet.engines.model import Model
from dfbnet.export.learner.sample import recent_images
from dfbnet.server.settings import DAY
from helpers import run_in_process
from released.images import set_modification_times
from stored_images import classify, read_rows

RELEASE = Path(__file__).with_name("5f0f3d1")
BUNDLE = RELEASE / "fp32"


@pytest.fixture
def folder(tmp_path):
    sample = shutil.copytree(RELEASE / "sample", tmp_path / "sample")
    return TrafficFolder.within(sample, Bundle.open(BUNDLE).manifest.name)


@pytest.fixture
def serve(folder):
    """Starts a server as the release was started, and returns its /model."""

    async def scenario(client):
        await client.host.poll()
        return (await client.get("/model")).json()

    options = {"learn": folder.path.parent, "external_learner": True, "max_disagreement": 0.05}
    return lambda: run_in_process("alone", Model.load(BUNDLE, device="cpu"), scenario, **options)


@pytest.mark.slow
@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_job_that_stopped_inside_a_shard_does_only_the_rest(tmp_path, monkeypatch, is_fixed):
    monkeypatch.chdir(shutil.copytree(RELEASE / "job", tmp_path / "job"))
    set_modification_times(Path("photos"))
    options = ("--bundle", BUNDLE, "--top-k", 2, "--device", "cpu")
    options += ("--fixed-thresholds",) * is_fixed
    summary = classify("photos", *options, "--out", "labels.jsonl")
    assert (summary["rows"], summary["this_run"]["files"]) == (12, 3)
    found, expected = read_rows("labels.jsonl"), read_rows("finished.jsonl")
    assert found.keys() == expected.keys()
    for name, row in expected.items():
        assert found[name].keys() >= row.keys()
        assert (found[name]["label"], found[name]["version"]) == (row["label"], row["version"])
        # Twelve rows are too few for a sample, so the bound takes each to the full model.
        assert found[name]["exit"] == (row["exit"] if is_fixed else 2)
        if found[name]["exit"] == row["exit"]:
            assert found[name]["confidence"] == pytest.approx(row["confidence"], abs=1e-4)
    # Of the nine rows that were done, so many had left early.
    assert summary["this_run"]["read_again"] == (0 if is_fixed else 5)


def test_the_learner_finds_every_image_with_its_scores_and_the_goal(folder):
    images, manifest = [*recent_images(folder, 0)], Bundle.open(BUNDLE).manifest
    assert images == sorted(folder.path.glob("sample-*"))
    scored = [image for image in images if folder.scores_of(image).exists()]
    assert 0 < len(scored) < len(images)
    stored = [unpack_scores(folder.scores_of(p).read_bytes(), manifest, "quick") for p in scored]
    with Classifier.load(BUNDLE, main_only=True, device="cpu") as classifier:
        expected = [answer.probabilities for answer in classifier.classify(scored)]
    np.testing.assert_allclose(stored, expected, atol=1e-4)
    assert folder.read(LearnerConfig).max_disagreement == 0.05


def test_the_images_become_private_and_their_age_counts_from_the_upgrade(
    folder, serve, monkeypatch
):
    def images_on_day(day):
        monkeypatch.setattr(time, "time_ns", lambda: now() + day * DAY * 10**9)
        serve()
        return {path: path.read_bytes() for path in folder.path.glob("sample-*")}

    now, before = time.time_ns, {path: path.read_bytes() for path in folder.path.glob("sample-*")}
    assert images_on_day(1000) == before != {}
    assert {path.stat().st_mode & 0o777 for path in before} == {0o600}
    assert folder.path.stat().st_mode & 0o777 == 0o700
    assert (folder.path / ".gitignore").read_text() == "*\n"
    assert images_on_day(1029) == before
    assert images_on_day(1031) == {}
    assert not any(folder.path.rglob("*sample-*"))


def test_a_budget_that_its_replica_still_holds_leaves_no_balance_for_the_next(folder, serve):
    with FileLock(folder.state / "account-1.lock"):
        assert serve()["steering"]["credit"] == 0


def test_the_budget_goes_on_and_gives_its_balance_once(serve):
    was, now = json.loads((RELEASE / "steering.json").read_text()), serve()["steering"]
    for name in ("answers", "audits", "changed"):
        assert now[name] == pytest.approx(was[name]), name
    for name in ("kept", "lost", "credit"):
        assert now["flags"][0][name] == pytest.approx(was["flags"][0][name]), name
    # More would not fit in today's slack.
    assert now["credit"] == now["cap"] < was["credit"]
    assert serve()["steering"] == now

    shutil.rmtree(cache_folder() / "budgets")
    again = serve()["steering"]
    assert (again["answers"], again["credit"], again["flags"][0]["credit"]) == (600, 0, 0)
