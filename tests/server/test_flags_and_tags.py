"""Flags and tags on every route, in the metrics, and under the error budget."""

import numpy as np
import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.server.core.loading import load_models
from dfbnet.server.settings import Settings
from helpers import add_flag, certify_by_hand, encode

TRITON_CONFIG = """name: "theirs" max_batch_size: 8
input [{name: "in" data_type: TYPE_FP32 dims: [3, 12, 12]}]
output [{name: "out" data_type: TYPE_FP32 dims: [6]}]"""


def test_every_route_gives_the_tags(tagger, pixels, known_costs, in_process, tmp_path):
    (config := tmp_path / "config.pbtxt").write_text(TRITON_CONFIG)
    files = [("file", encode(image)) for image in pixels[:8]]
    tensor = {"name": "pixels", "datatype": "UINT8", "shape": [8, 12, 12, 3]}
    call = {"inputs": [tensor | {"data": np.ravel(pixels[:8]).tolist()}]}

    async def scenario(client):
        one = await client.post("/classify", content=files[0][1])
        batch = await client.post("/classify/batch?top_k=1", files=files)
        outputs = {}
        for name in ("tiny-fp32", "theirs"):
            reply = await client.post(f"/v2/models/{name}/infer", json=call)
            outputs |= {
                o["name"]: np.reshape(o["data"], o["shape"]) for o in reply.json()["outputs"]
            }
        return one.json(), batch.json()["results"], outputs, (await client.get("/model")).json()

    model = Model.load(tagger.bundle, thresholds=(1, 1, 0))
    options = {"triton_config": str(config), "triton_output": "logits"}
    one, batch, outputs, described = in_process(model, scenario, **options)
    scores, raised = tagger.scores[2, :8], tagger.raised[2, :8]
    for answer, row, mask in zip(
        [one, *batch], scores[[0, *range(8)]], raised[[0, *range(8)]], strict=True
    ):
        found = {tag["class_id"]: tag["probability"] for tag in answer["tags"]}
        assert found == pytest.approx({n: row[n] for n in np.flatnonzero(mask)}, abs=1e-5)
    assert (outputs["tags"] == raised).all()
    np.testing.assert_allclose(outputs["scores"], scores, atol=1e-5)
    np.testing.assert_allclose(1 / (1 + np.exp(-outputs["out"])), scores, atol=1e-5)
    assert described["task"]["kind"] == "multi-label"


def test_a_server_counts_its_flags_and_closes_its_exits_for_those_that_it_loses(
    own_bundle, pixels, scores, known_costs, in_process
):
    # Exit 1 cannot see this flag on most of its images.
    class_id = int((scores[2] - scores[0]).mean(axis=0).argmax())
    above = float(np.median(scores[2, :, class_id]))
    add_flag(own_bundle, class_id, above)
    certify_by_hand(own_bundle, (0.002, 0.002, 0.0), min_recall=0.9)
    of_full = scores[2, :, class_id] > above
    files = [("file", encode(image)) for image in pixels]

    async def scenario(client):
        rounds = []
        for _ in range(12):
            rounds.append((await client.post("/classify/batch", files=files)).json()["results"])
        return rounds, (await client.get("/model")).json(), (await client.get("/metrics")).text

    options = {"max_disagreement": 0.99}
    rounds, described, metrics = in_process(Model.load(own_bundle), scenario, **options)
    raised = np.array([[bool(answer["tags"]) for answer in answers] for answers in rounds])
    assert all(a["exit"] == 3 for answers in rounds for a in answers if a["tags"])
    kept, lost = raised.sum(), (of_full & ~raised).sum()
    (flag,), (budget,) = described["flags"], described["steering"]["flags"]
    assert flag["raised"] == budget["kept"] == kept
    assert 25 <= lost <= 0.1 * (kept + lost) + budget["slack"]
    assert (flag["found_lost"] > 0, lost / 2 < budget["lost"] < 2 * lost) == (True, True)
    assert (budget["min_recall"], budget["credit"] < 20) == (0.9, True)
    assert (of_full & ~raised[-4:]).sum() < lost / 5
    labels = f'{{flag="{flag["label"]}",model="tiny-fp32"}}'
    assert f"dfbnet_flags_total{labels} {kept:.1f}" in metrics
    assert f"dfbnet_flags_lost_total{labels} {flag['found_lost']:.1f}" in metrics
    assert f"dfbnet_steering_flag_recall{labels} {budget['recall']}" in metrics


def test_a_certificate_for_tags_in_common_gets_a_budget_in_shares_of_tags(
    tagger, pixels, known_costs, in_process
):
    certify_by_hand(tagger.bundle, (0.001, 0.001, 0.0), risk="tag_mismatch", bound=0.9)

    async def scenario(client):
        await client.post("/classify/batch", files=[("file", encode(image)) for image in pixels])
        return (await client.get("/model")).json()["steering"], client.host.models.find(None)

    state, served = in_process(Model.load(tagger.bundle), scenario, audit_rate=1)
    early, _, full = tagger.raised
    mismatch = (early ^ full).sum(axis=1) / np.maximum((early | full).sum(axis=1), 1)
    assert (state["risk"], state["bound"], state["changed"]) == ("tag_mismatch", 0.9, 0)
    assert served.auditor.budget.state.found == pytest.approx(mismatch.sum())


def test_min_recall_needs_flags_or_tags(bundle):
    with pytest.raises(DfbnetError, match="--min-recall is for flags and tags"):
        load_models(Settings(bundles=[bundle], min_recall=0.9))
