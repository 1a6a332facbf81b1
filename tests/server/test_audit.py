import asyncio

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scipy.stats import binomtest

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.model import Model
from dfbnet.server.audit import auditor
from dfbnet.server.audit.drift import FALSE_ALARM_RATE, DriftMonitor
from dfbnet.server.core.registry import ModelRegistry
from helpers import encode, forcing, serving


def first_alarm(rates, seed):
    monitor = DriftMonitor(bound=0.05)
    changes = np.random.default_rng(seed).random(len(rates)) < rates
    return next((n for n, change in enumerate(changes.tolist()) if monitor.observe(change)), None)


def test_looking_after_every_answer_keeps_false_alarms_rare():
    alarms = [first_alarm(np.full(1000, 0.05), seed) is not None for seed in range(300)]
    assert np.mean(alarms) <= FALSE_ALARM_RATE


def test_a_long_clean_past_does_not_hide_drift():
    assert 50_000 < first_alarm(np.repeat([0.02, 0.25], [50_000, 500]), seed=0) < 50_300


def test_the_interval_is_wilsons():
    monitor = DriftMonitor(bound=None)
    for index in range(200):
        monitor.observe(index < 7)
    expected = binomtest(7, 200).proportion_ci(method="wilson")
    assert monitor.interval == pytest.approx(tuple(expected), abs=1e-5)


def test_a_server_stays_quiet_and_then_warns(own_bundle, pixels, scores):
    opened, thresholds = Bundle.open(own_bundle), (0.4, 1.0, 0.0)
    manifest = opened.manifest
    certificate = Certificate(
        **{"risk": "disagreement", "bound": 0.05, "confidence": 0.95, "observed": 0},
        **{"sample_size": 100, "tested": 80, "thresholds": thresholds, "precision": "fp32"},
        **{
            "segments": manifest.segment_hashes(on_cpu=True),
            "preprocessing": manifest.preprocessing,
        },
    )
    opened.set_defaults(thresholds, certificate)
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


def test_audits_are_sampled_wait_for_idle_time_and_count_their_drops(bundle, pixels, monkeypatch):
    monkeypatch.setattr(auditor, "_BACKLOG_ROWS", 10)
    monkeypatch.setattr(auditor, "random", np.random.default_rng(0))
    registry = ModelRegistry([Model.load(bundle, thresholds=forcing(0))], audit_rate=0.25)
    worker, (checker,) = registry.worker(None), registry.auditors.values()

    async def scenario():
        registry.start()
        with registry:
            checker.offer(await worker.run(pixels * 10, forcing(0)))
            await asyncio.sleep(0.05)
            busy = checker.info()
        while checker.info().pending:
            await asyncio.sleep(0.01)
        await registry.retire()
        return busy, checker.info()

    busy, idle = asyncio.run(asyncio.wait_for(scenario(), 60))
    assert (busy.audited, busy.pending, idle.audited) == (0, 10, 10)
    assert 120 < idle.dropped + 10 < 180
