"""`serve --audit-rate` with fixed thresholds, where audits only measure."""

import asyncio

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from dfbnet.engines.model import Model
from helpers import MAX_BATCH, certify_by_hand, encode, forcing


def test_a_server_stays_quiet_and_then_raises_the_alarm(own_bundle, pixels, scores, serving):
    certify_by_hand(own_bundle, (0.4, 1.0, 0.0))
    early = scores[0].max(axis=1) > 0.4
    changed = early & (scores[0].argmax(axis=1) != scores[2].argmax(axis=1))

    with serving(own_bundle, "--fixed-thresholds", "--audit-rate", 1) as client:

        def send(selected, query=""):
            files = [("file", encode(pixels[index])) for index in np.flatnonzero(selected)]
            assert client.post(f"/classify/batch{query}", files=files).status_code == 200
            return client.get("/model").json()["audit"]

        assert send(changed, "?thresholds=0,0,0")["sampled"] == 0
        audit = send(~changed)
        assert (audit["sampled"], audit["disagreement"]) == ((~changed).sum(), 0)
        assert (audit["bound"], audit["alarm"]) == (0.05, False)
        audit = send(changed)
        assert (audit["audited"], audit["disagreement"]) == (early.sum(), changed.mean())
        assert audit["alarm"]
        described = client.get("/model").json()
        assert (described["thresholds"], described["steering"]) == ([0.4, 1, 0], None)

        families = text_string_to_metric_families(client.get("/metrics").text)
        metrics = {s.name: s.value for family in families for s in family.samples}
        assert metrics["dfbnet_audit_disagreement"] == changed.mean()
        assert metrics["dfbnet_audit_disagreement_high"] == audit["interval"][1]
        assert (metrics["dfbnet_audit_alarm"], metrics["dfbnet_audit_dropped_total"]) == (1, 0)


def test_a_fused_answer_that_is_audited_stays_as_it_is(bundle, pixels, scores, in_process):
    async def scenario(client):
        return (await client.post("/classify", content=encode(pixels[0]))).json()

    answer = in_process(Model.load(bundle, thresholds=forcing(3)), scenario, audit_rate=1)
    assert (answer["exit"], answer["fused"]) == (3, True)
    assert abs(answer["confidence"] - scores[:, 0].mean(axis=0).max()) < 1e-5


def test_an_audit_goes_on_down_the_chain_in_the_usual_batches(bundle, pixels, scores, in_process):
    model = Model.load(bundle, thresholds=forcing(0))

    async def scenario(client):
        files = [("file", encode(image)) for image in pixels]
        results = (await client.post("/classify/batch", files=files)).json()["results"]
        return results, (await client.get("/model")).json()["audit"]

    results, audit = in_process(model, scenario, audit_rate=1)
    assert [(item["exit"], item["class_id"]) for item in results] == [
        (1, class_id) for class_id in scores[0].argmax(axis=1)
    ]
    assert audit["disagreements"] == (scores[0].argmax(axis=1) != scores[2].argmax(axis=1)).sum()
    workspace = model.chain.workspace
    assert [workspace.rows_run(segment) for segment in range(3)] == [len(pixels)] * 3
    assert workspace.launches_by_size[2][MAX_BATCH] == len(pixels) // MAX_BATCH


def test_a_server_that_is_never_idle_audits_at_its_rate(bundle, pixels, in_process, even_draws):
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
