"""`serve --learn`, with the learner's part played by hand."""

import asyncio
import errno
import json
import os
import random
import shutil

import numpy as np
import pytest
from probes import is_running

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.learning.messages import LearnerConfig, LearnerStatus
from dfbnet.engines.learning.traffic_folder import TrafficFolder, unpack_scores
from dfbnet.engines.model import Model
from dfbnet.server.core.loading import load_models
from dfbnet.server.core.local_host import LocalHost
from dfbnet.server.learning import coordinator, learner_process, sample_store, savings_watch
from dfbnet.server.learning.sampler import TrafficSampler
from dfbnet.server.settings import Settings
from helpers import certify_by_hand, edit_manifest, encode, eventually, serving
from support.server_process import children_of

FAST, SLOW = (0.001, 1.0, 0.0), (1.0, 0.001, 0.0)
BLOCK = 4096


@pytest.fixture
def folder(tmp_path):
    return TrafficFolder.within(tmp_path / "sample", "tiny-fp32")


@pytest.fixture
def learn(own_bundle, known_costs, folder, in_process, monkeypatch):
    """Runs a scenario against a learning server whose bound is so loose that it never bites."""
    monkeypatch.setattr(savings_watch, "WINDOW", 100)
    usual = {"learn": folder.path.parent, "external_learner": True, "max_disagreement": 0.99}
    return lambda scenario, **more: in_process(Model.load(own_bundle), scenario, **usual | more)


async def send(client, pixels, query=""):
    files = [("file", encode(image)) for image in pixels]
    return (await client.post(f"/classify/batch{query}", files=files)).json()["results"]


async def until(client, condition):
    """What /model says once that holds of it."""
    while True:
        await client.host.poll()
        if condition(described := (await client.get("/model")).json()):
            return described
        await asyncio.sleep(0.02)


def live(version):
    return lambda described: described["version"] == version


def publish(bundle, thresholds):
    certify_by_hand(bundle, thresholds)
    return Bundle.open(bundle).manifest.version


def test_every_image_is_sampled_and_those_that_reached_the_model_have_its_scores(
    learn, own_bundle, folder, pixels, scores
):
    async def scenario(client):
        for part, thresholds in zip(
            np.split(np.array(pixels), 3), ("000", "110", "111"), strict=True
        ):
            await send(client, part, f"?thresholds={','.join(thresholds)}")
        await client.post("/classify", content=b"not an image")

    learn(scenario)
    images, manifest = sorted(folder.path.glob("*.png")), Bundle.open(own_bundle).manifest
    assert [path.read_bytes() for path in images] == [*map(encode, pixels)]
    assert [folder.scores_of(path).exists() for path in images] == [20 <= n < 40 for n in range(60)]
    stored = folder.scores_of(images[20]).read_bytes()
    np.testing.assert_allclose(unpack_scores(stored, manifest, "quick"), scores[2, 20], atol=1e-4)
    another = manifest.model_copy(update={"main_stream_id": "another"})
    assert unpack_scores(stored, another, "quick") is None
    assert unpack_scores(stored[:-4], manifest, "quick") is None


def test_a_full_sample_draws_like_a_reservoir_and_fills_again_after_a_fall(folder, pixels):
    samples, draw, content = (
        TrafficSampler(folder, 50 * BLOCK, 0.1, True),
        random.Random(0),
        encode(pixels[0]),
    )
    chances = []
    for _ in range(1000):
        chances.append(samples.chance)
        if draw.random() < samples.chance:
            samples.offer(lambda: content, len(content), b"")
            samples._writer.submit(int).result()
    assert chances[:51] == [1] * 51
    assert chances[200] == pytest.approx(50 / 200, rel=0.35)
    assert chances[-1] == 0.1
    assert len(list(folder.path.glob("*.png"))) == 50
    samples.refill(2**63)
    samples.close()
    assert samples.chance == 1


def test_replicas_keep_to_one_limit_between_them(folder, pixels):
    replicas, content = (
        [TrafficSampler(folder, 40 * BLOCK, 1, True) for _ in "ab"],
        encode(pixels[0]),
    )
    for samples in replicas * 50:
        samples.offer(lambda: content, len(content), b"scores")
        samples._writer.submit(int).result()
    for samples in replicas:
        samples.close()
    assert len(list(folder.path.glob("*.png"))) == len(list(folder.state.glob("scores/*"))) == 20


def test_only_a_certified_version_of_the_same_model_goes_live_by_itself(
    learn, own_bundle, replace_model, pixels
):
    async def stays(client, version):
        for _ in range(3):
            await client.host.poll()
            await asyncio.sleep(0.05)
        assert (await client.get("/model")).json()["version"] == version

    async def scenario(client):
        first = (await client.get("/model")).json()["version"]
        edit_manifest(own_bundle, thresholds=[0.3, 0.3, 0])
        await stays(client, first)
        await send(client, pixels)
        second = publish(own_bundle, FAST)
        assert (await until(client, live(second)))["steering"]["answers"] == len(pixels)
        replace_model()
        publish(own_bundle, FAST)
        await stays(client, second)

    learn(scenario)


@pytest.mark.parametrize(("before", "after", "goes_back"), [(FAST, SLOW, 1), (SLOW, FAST, 0)])
def test_a_version_that_saves_less_in_service_is_undone(
    learn, own_bundle, pixels, before, after, goes_back
):
    first = publish(own_bundle, before)

    async def scenario(client):
        await send(client, pixels * 4)
        second = publish(own_bundle, after)
        await until(client, live(second))
        # After an unlucky audit, the verdict waits for five windows of answers.
        for _ in range(3):
            await send(client, pixels * 4)
        return second, await until(client, live(first if goes_back else second))

    second, described = learn(scenario, audit_rate=1e-3, max_disagreement=0.999)
    assert described["learning"]["rollbacks"] == goes_back
    assert Bundle.open(own_bundle).manifest.version == (first if goes_back else second)


def test_a_fall_in_the_savings_begins_a_new_sample(learn, own_bundle, folder, pixels):
    publish(own_bundle, FAST)

    async def scenario(client):
        for _ in range(2):
            await send(client, pixels * 2)
            steady = await until(
                client, lambda described: described["learning"]["sample_chance"] < 1
            )
        assert steady["learning"]["savings_fell_at"] is None
        await send(client, pixels * 2, "?thresholds=1,1,0")
        return await until(client, lambda described: described["learning"]["savings_fell_at"])

    described = learn(scenario, sample_mib=30 * BLOCK / 2**20)
    assert folder.read(LearnerConfig).since / 1e9 == described["learning"]["savings_fell_at"]
    assert folder.read(LearnerConfig).max_disagreement == 0.99


def test_every_problem_is_reported_and_none_harms_serving(
    learn, own_bundle, folder, pixels, monkeypatch, caplog
):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def reported(client, words):
        await until(client, lambda described: words in (described["learning"]["problem"] or ""))
        assert "label" in (await send(client, pixels[:1]))[0]
        assert 'dfbnet_learning_failing{model="tiny-fp32"} 1' in (await client.get("/metrics")).text

    async def scenario(client):
        publish(own_bundle, FAST)
        next(own_bundle.glob("segment-1.*")).write_bytes(b"cut short")
        await reported(client, "could not be loaded")
        assert client.host.reloads == {"ok": 0, "failed": 1}
        folder.write(LearnerStatus(error="its process was killed", failures=1))
        await reported(client, "its process was killed")
        monkeypatch.setattr(coordinator, "_NO_LEARNER_SECONDS", 0)
        await reported(client, "No learner is running")
        monkeypatch.setattr(sample_store, "write_private", full_disk)
        await send(client, pixels[:1])
        await reported(client, "No space left")

    learn(scenario)
    assert "its process was killed" in caplog.text


# The first one is killed, and the second waits to be stopped.
FAKE_LEARNER = """
import logging, os, signal, time
def run(link, launch):
    launch.set_up_logs()
    logging.getLogger("dfbnet").warning("50%s <odd>")
    signal.signal(signal.SIGTERM, lambda *_: (launch.data / "stopped").touch() or os._exit(0))
    if not (launch.data / "once").exists():
        (launch.data / "once").touch()
        os.kill(os.getpid(), 9)
    (launch.data / "twice").touch()
    time.sleep(600)
"""


def test_a_learner_that_dies_is_started_again(learn, folder, monkeypatch, tmp_path, capfd):
    (tmp_path / "fake_learner.py").write_text(FAKE_LEARNER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(learner_process, "LEARNER", "fake_learner:run")
    monkeypatch.setattr(learner_process, "_FIRST_WAIT", 0.3)

    async def scenario(client):
        dead = await until(client, lambda described: described["learning"]["problem"])
        again = await until(client, lambda described: not described["learning"]["problem"])
        await until(client, lambda _: (folder.path / "twice").exists())
        return dead["learning"]["problem"], again["learning"]["restarts"]

    assert learn(scenario, external_learner=False) == ("The learner was killed by SIGKILL", 1)
    assert "warning: Learner: 50%s <odd>" in capfd.readouterr().err.splitlines()
    assert (folder.path / "stopped").exists()


@pytest.mark.slow
def test_a_learner_that_fails_says_why_and_the_next_one_clears_that(learn, folder, monkeypatch):
    monkeypatch.setenv("DFBNET_MIN_PHOTOS", "0")
    monkeypatch.setattr(learner_process, "_FIRST_WAIT", 0.3)

    async def scenario(client):
        failed = await until(client, lambda described: described["learning"]["problem"])
        monkeypatch.setenv("DFBNET_MIN_PHOTOS", "7")
        again = await until(client, lambda described: described["learning"]["next_round_at"] == 7)
        return failed["learning"]["problem"], again["learning"]["problem"]

    failed, again = learn(scenario, external_learner=False)
    assert (failed.startswith("The learner ended: "), again) == (True, None)
    assert "DFBNET_MIN_PHOTOS" in failed


@pytest.mark.slow
def test_a_learner_logs_as_json_and_ends_with_a_killed_server(own_bundle, folder, pixels):
    options = ("--learn", folder.path.parent, "--log-json", "--device", "cpu")
    with serving(own_bundle, *options, DFBNET_MIN_PHOTOS="1") as client:
        client.post("/classify", content=encode(pixels[0])).raise_for_status()
        eventually(lambda: "Learner: Learning from 1 images" in client.server.log.read_text())
        (learner,) = client.server.workers()
        eventually(lambda: children_of(learner))
        (round_,) = children_of(learner)
        os.kill(client.server.pid, 9)
        eventually(lambda: not (is_running(learner) or is_running(round_)))
        lines = [*map(json.loads, client.server.log.read_text().splitlines())]
    assert lines[-1]["message"] == "Learner: The round is cancelled"
    assert folder.read(LearnerStatus).state == "waiting"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learn": "a", "thresholds": "0,0,0"}, "--learn sets the thresholds itself"),
        ({"learn": "a", "sample_folder": "b"}, "leave out --sample-folder"),
        ({"external_learner": True}, "needs --learn"),
        ({"shadow": True, "main_only": True}, "takes no --main-only"),
    ],
)
def test_options_that_conflict_are_named(bundle, options, message):
    with pytest.raises(DfbnetError, match=message):
        Settings(bundles=[bundle], **options)


def verdicts(*stretches, trial_after=None):
    """Each stretch has a number of answers, their savings, and the balance in units of cap / 2."""
    watch, found, answers = savings_watch.SavingsWatch(), {}, 0
    for length, saved, level in stretches:
        for _ in range(length // 100):
            answers += 100
            verdict = watch.observe(100, saved, level)
            found.setdefault(verdict, answers)
            if answers == trial_after:
                watch.start_trial()
    return {verdict: at for verdict, at in found.items() if verdict}


def test_a_loss_that_an_unlucky_audit_may_explain_must_last():
    good = (2000, 0.6, 0.3)
    assert verdicts(good, (1000, 0.1, 0.3)) == {"fell": 2400}
    # Two audits at the least chance empty half the cap, and it takes more to empty all of it.
    assert verdicts((2000, 0.6, 1), (1000, 0.1, 0)) == {}
    assert verdicts((2000, 0.6, 2), (1000, 0.1, 0)) == {"fell": 2400}
    assert verdicts(good, (3000, 0, -0.1), good) == {}
    assert verdicts(good, (6000, 0, -0.1)) == {"fell": 7200}


def test_a_new_version_gets_time_to_earn_the_old_ones_balance():
    old = (2000, 0.7, 3)
    assert verdicts(old, (1000, 0.6, 3), trial_after=2000) == {"worse": 3000}
    assert verdicts(old, (3000, 0.6, 1), (3000, 0.72, 2), trial_after=2000) == {}
    assert verdicts(old, (5900, 0.6, 1), trial_after=2000) == {"worse": 7900}


def test_what_one_model_learns_leaves_the_others_as_they_are(own_bundle, known_costs, tmp_path):
    edit_manifest(other := shutil.copytree(own_bundle, tmp_path / "other"), name="other")
    settings = Settings(bundles=[own_bundle, other], learn=tmp_path / "s", external_learner=True)

    async def scenario():
        host = LocalHost(load_models(settings), settings)
        async with host.running():
            untouched = host.models.find("other")
            (other / "manifest.json").write_text("half written")
            version = publish(own_bundle, FAST)
            while not host.reloads["ok"]:
                await host.poll()
                await asyncio.sleep(0.02)
            await host.check_health()
            return host.models.find(None).version == version, host.models.find("other") is untouched

    assert asyncio.run(asyncio.wait_for(scenario(), 60)) == (True, True)
