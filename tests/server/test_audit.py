import asyncio

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scipy.stats import binomtest

from dfbnet.engines.audit import drift_auditor
from dfbnet.engines.audit.drift import FALSE_ALARM_RATE, DriftMonitor
from dfbnet.engines.model import Model
from helpers import MAX_BATCH, certify_by_hand, encode, forcing


def first_alarm(rates, seed, repeats=1):
    monitor = DriftMonitor(bound=0.05)
    changes = np.random.default_rng(seed).random(len(rates)) < rates
    images = np.arange(len(rates)).repeat(repeats).tolist()
    return next((n for n in images if monitor.observe(bool(changes[n]), n)), None)


@pytest.mark.parametrize("repeats", [1, 5])
@pytest.mark.slow
def test_looking_after_every_answer_keeps_false_alarms_rare(repeats):
    alarms = [first_alarm(np.full(1000, 0.05), seed, repeats) is not None for seed in range(300)]
    assert np.mean(alarms) <= FALSE_ALARM_RATE


def test_a_long_clean_past_does_not_hide_drift():
    assert 50_000 < first_alarm(np.repeat([0.02, 0.25], [50_000, 500]), seed=0) < 50_300


def test_the_interval_is_wilsons():
    monitor = DriftMonitor(bound=None)
    for index in range(200):
        monitor.observe(index < 7, index)
    expected = binomtest(7, 200).proportion_ci(method="wilson")
    assert monitor.interval == pytest.approx(tuple(expected), abs=1e-5)


def test_a_server_stays_quiet_and_then_warns(own_bundle, pixels, scores, serving):
    certify_by_hand(own_bundle, (0.4, 1.0, 0.0))
    early = scores[0].max(axis=1) > 0.4
    changed = early & (scores[0].argmax(axis=1) != scores[2].argmax(axis=1))

    with serving(own_bundle, "--audit-rate", 1) as client:

        def send(selected, query=""):
            files = [("file", encode(pixels[index])) for index in np.flatnonzero(selected)]
            assert client.post(f"/classify/batch{query}", files=files).status_code == 200
            return client.server.finished_audit()

        assert client.get("/model").json()["certificate"]["bound"] == 0.05
        assert send(changed, "?thresholds=0,0,0")["sampled"] == 0
        audit = send(~changed)
        assert (audit["sampled"], audit["disagreement"], audit["alarm"]) == (
            (~changed).sum(),
            0,
            False,
        )
        audit = send(changed)
        assert (audit["audited"], audit["disagreement"]) == (early.sum(), changed.mean())
        assert audit["alarm"]
        assert client.server.log.read_text().count("has passed the certified 5.00%") == 1

        families = text_string_to_metric_families(client.get("/metrics").text)
        metrics = {s.name: s.value for family in families for s in family.samples}
        assert metrics["dfbnet_audit_disagreement"] == changed.mean()
        assert metrics["dfbnet_audit_disagreement_high"] == audit["interval"][1]
        assert (metrics["dfbnet_audit_alarm"], metrics["dfbnet_audit_dropped_total"]) == (1, 0)


def test_an_audit_goes_on_down_the_chain_in_the_usual_batches(bundle, pixels, scores, in_process):
    model = Model.load(bundle, thresholds=forcing(0))

    async def scenario(client):
        files = [("file", encode(image)) for image in pixels]
        results = (await client.post("/classify/batch", files=files)).json()["results"]
        while (described := (await client.get("/model")).json())["audit"]["pending"]:
            await asyncio.sleep(0.01)
        return results, described["audit"], client.host.answers

    results, audit, counters = in_process(model, scenario, audit_rate=1)
    assert [(item["exit"], item["class_id"]) for item in results] == [
        (1, class_id) for class_id in scores[0].argmax(axis=1)
    ]
    assert audit["disagreements"] == (scores[0].argmax(axis=1) != scores[2].argmax(axis=1)).sum()
    workspace = model.chain.workspace
    assert [workspace.rows_run(segment) for segment in range(3)] == [len(pixels)] * 3
    assert workspace.launches_by_size[2][MAX_BATCH] == len(pixels) // MAX_BATCH
    whole = sum(graph.multiply_adds for graph in model.bundle.manifest.segments)
    assert counters.work["tiny-fp32",] == len(pixels) * whole


def test_a_server_that_is_never_idle_audits_at_its_rate(bundle, pixels, monkeypatch, in_process):
    monkeypatch.setattr(drift_auditor, "random", np.random.default_rng(0))

    async def scenario(client):
        async def send():
            for image in pixels * 2:
                await client.post("/classify", content=encode(image))

        with client.host.models:
            await asyncio.gather(*(send() for _ in range(4)))
            return (await client.get("/model")).json()["audit"]

    audit = in_process(Model.load(bundle, thresholds=forcing(0)), scenario, audit_rate=0.25)
    assert 100 < audit["audited"] < 140


def test_the_sample_folder_stays_bounded_and_spares_other_files(
    bundle, pixels, tmp_path, in_process
):
    (folder := tmp_path / "for-tiny-fp32").mkdir()
    (folder / "mine.png").touch()
    files = [encode(image) for image in pixels[:20]]

    async def scenario(client):
        for file in (*files, b"not an image"):
            await client.post("/classify", content=file)
            await asyncio.sleep(0.01)

    limits = {"sample_rate": 1, "sample_mib": 5 * 4096 / 2**20}
    for _ in range(2):
        in_process(Model.load(bundle), scenario, sample_folder=tmp_path, **limits)
    kept = [path.read_bytes() for path in folder.glob("sample-*.png")]
    assert len(kept) == 5
    assert set(kept) <= set(files[10:])
    assert (folder / "mine.png").exists()
