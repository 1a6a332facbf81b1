"""Confidence cuts and filters, on every route."""

import numpy as np
import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.server.http.schemas import Answer
from helpers import add_cuts, assert_filtered, certify_by_hand, encode


async def on_every_route(client, pixels):
    batch = await client.post("/classify/batch", files=[("file", encode(item)) for item in pixels])
    one = await client.post("/classify", content=encode(pixels[0]))
    assert one.json().keys() == batch.json()["results"][0].keys() <= Answer.model_fields.keys()
    tensor = {"name": "pixels", "datatype": "UINT8", "shape": [len(pixels), 12, 12, 3]}
    call = {"inputs": [tensor | {"data": np.ravel(pixels).tolist()}]}
    reply = await client.post("/v2/models/tiny-fp32/infer", json=call)
    assert "NaN" not in reply.text, "JSON has no such number"
    tensors = {o["name"]: np.reshape(o["data"], o["shape"]) for o in reply.json()["outputs"]}
    return batch.json()["results"], tensors, (await client.get("/model")).json()


def test_every_route_gives_a_filters_outputs(filtering, pixels, known_costs, in_process):
    answers, tensors, described = in_process(
        Model.load(filtering.bundle), lambda client: on_every_route(client, pixels)
    )
    assert_filtered(answers, filtering)
    is_early = np.array([item["exit"] < 3 for item in answers])
    assert 0.5 < min(item["confidence"] for item in answers) < 1
    assert [*tensors] == ["aesthetic", "watermark", "embedding", "label", "exit", "fused", "kept"]
    assert tensors["kept"].tolist() == [item["kept"] for item in answers]
    rows = np.hstack([tensors[name] for name in ("aesthetic", "watermark", "embedding")])
    expected = np.where(is_early[:, None], np.nan, filtering.outputs)
    np.testing.assert_allclose(rows.astype(float), expected, atol=1e-4)
    assert described["flags"][0]["raised"] == 2 * tensors["kept"].sum() + answers[0]["kept"]
    assert described["task"]["rules"][0]["output"] == "aesthetic"


def test_every_route_says_whether_an_answer_is_accepted(
    own_bundle, pixels, scores, known_costs, in_process
):
    add_cuts(own_bundle, cut := float(np.median(scores[0].max(axis=1))))
    model = Model.load(own_bundle, thresholds=(0, 0, 0))
    answers, tensors, _ = in_process(model, lambda client: on_every_route(client, pixels))
    expected = (scores[0].max(axis=1) > cut).tolist()
    assert [item["accepted"] for item in answers] == tensors["accepted"].tolist() == expected


def test_a_budget_counts_an_answer_that_only_crosses_the_cut(
    own_bundle, pixels, scores, known_costs, in_process
):
    tops, same_class = scores.max(axis=2), scores[0].argmax(axis=1) == scores[2].argmax(axis=1)
    image = int((abs(tops[0] - tops[2]) * same_class).argmax())
    assert same_class[image]
    add_cuts(own_bundle, float(tops[[0, 2], image].mean()))
    certify_by_hand(own_bundle, (0.002, 0.002, 0.0))

    async def scenario(client):
        await client.post("/classify", content=encode(pixels[image]))
        return client.host.models.find(None).auditor.budget.state.found

    assert in_process(Model.load(own_bundle), scenario, audit_rate=1) == 1


def test_shadow_mode_counts_the_kept_images_that_exits_would_lose(
    filtering, pixels, known_costs, in_process
):
    model = Model.load(filtering.bundle, thresholds=(0, 0, 0))

    async def scenario(client):
        files = [("file", encode(image)) for image in pixels]
        reply = await client.post("/classify/batch", files=files)
        return reply.json()["results"], (await client.get("/model")).json()["shadow"]

    answers, shadow = in_process(model, scenario, shadow=True, fixed_thresholds=True)
    assert [item["kept"] for item in answers] == filtering.kept.tolist()
    assert shadow["changed"] == filtering.kept.sum()


def test_another_models_tensors_are_refused_for_a_filter(filtering, in_process, tmp_path):
    (config := tmp_path / "config.pbtxt").write_text(
        'name: "theirs" max_batch_size: 8 input [{name: "in" data_type: TYPE_FP32 dims: [3,12,12]}]'
        ' output [{name: "out" data_type: TYPE_FP32 dims: [2]}]'
    )
    with Model.load(filtering.bundle) as model, pytest.raises(DfbnetError, match="raw outputs"):
        in_process(model, None, triton_config=str(config), triton_output="logits")
