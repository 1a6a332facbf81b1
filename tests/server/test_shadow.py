"""`serve --shadow`, trial requests, and the history that the page draws."""

import numpy as np
import pytest

from dfbnet.engines.budget.findings import Findings
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import cache_folder
from dfbnet.engines.model import Model
from dfbnet.server.core.history import History, Meter, Period, Totals
from helpers import certify_by_hand, encode, reference_answer

COSTS = (0.2, 0.4, 1.1, 1.1)


async def periods_of(client):
    await client.host.poll()
    return (await client.get("/history")).json()["periods"]


def test_a_shadow_gives_the_models_own_answers_and_counts_what_exits_would_do(
    own_bundle, pixels, scores, known_costs, in_process
):
    thresholds = tuple(float(np.median(own.max(axis=1))) + 1e-3 for own in scores)
    certify_by_hand(own_bundle, thresholds)
    would_be = [reference_answer(scores[:, n], thresholds) for n in range(len(pixels))]
    outcomes = [number - 1 + fused for number, fused, _ in would_be]
    full = scores[2].argmax(axis=1)
    changed = int((np.argmax([own for *_, own in would_be], axis=1) != full).sum())
    files = [("file", encode(image)) for image in pixels]

    async def scenario(client):
        reply = await client.post("/classify/batch?thresholds=0,0,0", files=files)
        described, metrics = (await client.get("/model")).json(), await client.get("/metrics")
        return reply.json()["results"], described, metrics.text, await periods_of(client)

    results, described, metrics, past = in_process(
        Model.load(own_bundle), scenario, shadow=True, fixed_thresholds=True
    )
    assert [(item["class_id"], item["exit"]) for item in results] == [(n, 3) for n in full]
    shadow = described["shadow"]
    assert shadow["answers"] == np.bincount(outcomes, minlength=4).tolist()
    assert shadow["changed"] == sum(item["changed"] for item in past) == changed > 0
    assert sum(sum(item["changed_by_class"].values()) for item in past) == changed
    assert shadow["compute_saved"] == pytest.approx(1 - np.take(COSTS, outcomes).mean())
    assert described["compute_saved"] < 0
    assert f'dfbnet_shadow_changed_total{{model="tiny-fp32"}} {changed:.1f}' in metrics


def test_a_shadow_keeps_a_budget_as_in_service_but_leaves_the_real_one_alone(
    own_bundle, pixels, scores, known_costs, in_process
):
    certify_by_hand(own_bundle, (0.02, 0.02, 0.0))
    hard = (scores[0].argmax(axis=1) != scores[2].argmax(axis=1)).argmax()

    async def scenario(client):
        reply = await client.post("/classify/batch", files=[("file", encode(pixels[hard]))] * 250)
        return reply.json()["results"], (await client.get("/model")).json()

    results, described = in_process(Model.load(own_bundle), scenario, shadow=True)
    assert {item["class_id"] for item in results} == {scores[2, hard].argmax()}
    assert not any("outside_bound" in item for item in results)
    steering, shadow = described["steering"], described["shadow"]
    assert (steering["answers"], steering["credit"] < 20) == (250, True)
    assert 0 < shadow["changed"] == shadow["answers"][0] < 200
    assert steering["compute_saved"] == shadow["compute_saved"]
    assert not (cache_folder() / "budgets").exists()


def test_a_trial_is_no_traffic(bundle, pixels, known_costs, tmp_path, in_process):
    async def scenario(client):
        async def send(query):
            return await client.post(f"/classify?{query}", content=encode(pixels[0]))

        assert (await send("trial=true&thresholds=1,1,0")).json()["exit"] == 3
        for query in ("trial=true", "trial=true&thresholds=null,1,0"):
            assert "give all its thresholds" in (await send(query)).json()["error"]["message"]
        assert await periods_of(client) == []
        await send("thresholds=0,0,0")
        return (await client.get("/model")).json(), await periods_of(client)

    options = {"sample_folder": tmp_path, "sample_rate": 1}
    described, (period,) = in_process(Model.load(bundle), scenario, **options)
    assert described["answers"] == period["answers"] == [1, 0, 0, 0]
    assert described["compute_saved"] == period["saved"] == pytest.approx(1 - COSTS[0])
    assert len(list(tmp_path.rglob("*.png"))) == 1


def test_time_spent_while_no_answer_is_counted_goes_to_the_next_answers(bundle):
    meter = Meter(Bundle.open(bundle).manifest, Totals([0], (0, 0), Findings()))
    mid_batch = meter.period_until(Totals([0], (20, 100), Findings(audits=1)))
    answered = meter.period_until(Totals([100], (30, 100), Findings(audits=1)))
    assert (mid_batch.count, mid_batch.audits, mid_batch.saved) == (0, 1, None)
    assert (answered.count, answered.audits, answered.saved) == (100, 0, pytest.approx(0.7))


def test_a_long_history_gets_coarser_and_loses_no_answer_and_no_version():
    history = History()
    for second in range(3000):
        counts = {"answers": [3, 1, 0], "watched": 4, "audits": 1, "changed": 0.5}
        version = f"v{second // 1000}"
        history.add(
            Period(ended=second, version=version, saved=0.25, changed_by_class={"a": 1}, **counts)
        )
    assert 300 < len(history.periods) <= 600
    for version in ("v0", "v1", "v2"):
        own = [item for item in history.periods if item.version == version]
        assert sum(item.count for item in own) == 4000
        assert sum(item.changed_by_class["a"] for item in own) == 1000
    assert {item.saved for item in history.periods} == {0.25}
    history.add(history.periods[-1].model_copy(update={"ended": 3000 + 24 * 3600}))
    assert len(history.periods) == 1
