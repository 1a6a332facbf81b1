"""`serve --max-disagreement`: the controller on made-up scores, and then in a server."""

import asyncio
from functools import partial

import numpy as np
import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.audit import steering
from dfbnet.engines.audit.controller import Controller
from dfbnet.engines.audit.sampling_bounds import RISK, interval, linear_slack
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import ONE_LABEL
from dfbnet.server.settings import Settings
from helpers import certify_by_hand, encode, run_in_process
from steering import replay

COSTS = (0.15, 1.15)
EASY, HARD, TREACHEROUS, HOPELESS = np.arange(4000).reshape(4, -1)


@pytest.fixture(scope="module")
def record():
    """Exit 1 is mostly sure; often unsure; sure and wrong; and never sure."""
    random = np.random.default_rng(0)
    doubts = [random.beta(0.3, 6, 1000), random.beta(1, 3, 1000), [1e-4] * 1000, [0.999] * 1000]
    wrong = random.random(4000) < np.concatenate([*doubts[:2], [0.5] * 1000, doubts[3]])
    confidences = np.array([1 - np.concatenate(doubts), np.ones(4000)])
    return ExitAnswers(confidences, np.array([wrong, 0 * wrong, 0 * wrong]), ONE_LABEL)


def run(record, *kinds, certified=None, length=30_000, seed=0):
    controller, random = Controller(0.02, COSTS, certified, seed=seed), np.random.default_rng(seed)
    return replay(controller, [*COSTS], record, (random.choice(kind, length) for kind in kinds))


def test_the_exits_open_tighten_and_open_again(record):
    result = run(record, EASY, HARD, EASY)
    assert np.mean(result.changed) < 0.022
    assert max(result.cost[::2]) < 0.45 < result.cost[1] < 1.03


@pytest.mark.parametrize("seed", range(3))
def test_the_promise_holds_when_confidence_means_nothing(record, seed):
    result = run(record, EASY, TREACHEROUS, certified=(0.8, 0), seed=seed)
    assert (result.kept_promise, result.covered) == (True, True)
    assert np.mean(result.changed) < 0.03


def test_exits_that_do_not_pay_are_bypassed_and_probed(record):
    result = run(record, HOPELESS, EASY)
    assert result.cost[0] < 1.03
    assert result.cost[1] < 0.6


def test_it_starts_from_the_certificate_or_closed():
    assert Controller(0.02, (0.1, 0.3, 1.2), (0.9, 1, 0.75)).thresholds() == (0.9, 1, 0)
    assert Controller(0.02, COSTS, None).thresholds() is None


@pytest.mark.parametrize("seed", range(3))
def test_the_promise_covers_the_answers_in_flight(record, seed):
    controller = Controller(0.02, COSTS, (0.8, 0), 0.2, seed=seed)
    phases = [np.random.default_rng(seed).choice(TREACHEROUS, 8192)]
    assert replay(controller, [*COSTS], record, phases, in_flight=4096).kept_promise
    assert controller.slack < 600


def test_a_tight_bound_opens_sooner_and_has_less_slack(record):
    controller = Controller(0.001, COSTS, None, seed=0)
    never_changed = EASY[~record.changed(record.decisions[0])[EASY]]
    replay(controller, [*COSTS], record, [np.resize(never_changed, 40_000)])
    assert controller.thresholds()[0] < 1 / (1 + 12 * 0.001)
    assert controller.slack < Controller(0.02, COSTS, None).slack / 4


def test_an_exit_that_was_certified_closed_opens_as_credit_gathers():
    controller = Controller(0.02, (0.1, 0.3, 1.2), (0.9, 1, 0))
    for _ in range(10_000):
        controller.note_bypassed()
    assert 0.9 < controller.thresholds()[1] < 0.99


@pytest.mark.parametrize(
    ("proved", "starts_open"),
    [({"bound": 0.002}, True), ({"bound": 0.02}, False), ({"risk": "accuracy_loss"}, False)],
)
def test_it_never_starts_looser_than_the_bound(
    own_bundle, known_costs, caplog, proved, starts_open
):
    certify_by_hand(own_bundle, (0.5, 0.5, 0.0), **{"bound": 0.001} | proved)

    async def scenario(client):
        return (await client.get("/model")).json()["thresholds"]

    live = run_in_process("alone", Model.load(own_bundle), scenario, max_disagreement=0.002)
    assert live == ([0.5, 0.5, 0] if starts_open else [1, 1, 0])
    assert ("steering starts closed" in caplog.text) != starts_open


def test_images_that_are_queued_when_the_credit_ends_get_the_main_streams_answer(
    own_bundle, pixels, scores, known_costs, in_process
):
    certify_by_hand(own_bundle, (0.02, 0.02, 0.0), bound=0.02)
    main = scores[2].argmax(axis=1)
    hard = (scores[0].argmax(axis=1) != main).argmax()
    files = [("file", encode(pixels[hard]))] * 800

    async def scenario(client):
        reply = await client.post("/classify/batch?thresholds=null,null,null", files=files)
        return reply.json()["results"], (await client.get("/model")).json()["steering"]

    options = {"max_disagreement": 0.02, "audit_rate": 1, "max_images": 800}
    results, state = in_process(Model.load(own_bundle), scenario, **options)
    changed = sum(item["class_id"] != main[hard] for item in results)
    assert state["answers"] == 800
    assert 160 <= changed <= 0.02 * 800 + state["slack"] < 500
    assert any(item["thresholds"] == [1, 1, 0] and item["exit"] == 3 for item in results)


def test_the_bounds_hold_at_all_times_and_are_not_idle():
    changes, chance = np.arange(1, 5001), 0.05
    estimates = (np.random.default_rng(0).random((400, 5000)) < chance).cumsum(axis=1) / chance
    slack = linear_slack(chance, 0.9)
    assert 0 < (changes > estimates / 0.9 + slack).any(axis=1).mean() <= RISK * 1.3
    ends = np.array([interval(n / chance, n / chance, chance) for n in range(400)])
    low, high = ends[(estimates * chance).round().astype(int)].transpose(2, 0, 1)
    assert ((changes < low) | (changes > high)).any(axis=1).mean() <= RISK
    assert (high - low)[:, -1].mean() < 0.5 * 5000


def test_a_server_counts_what_it_changed_and_closes_its_exits(
    own_bundle, pixels, scores, known_costs, monkeypatch, in_process
):
    monkeypatch.setattr(steering, "Controller", partial(Controller, seed=0))
    certify_by_hand(own_bundle, (0.02, 0.02, 0.0), bound=0.02)
    main = scores[2].argmax(axis=1)
    hard = np.flatnonzero(scores[0].argmax(axis=1) != main)
    files = [("file", encode(pixels[index])) for index in hard]

    async def scenario(client):
        async def send(query=""):
            results = (await client.post(f"/classify/batch{query}", files=files)).json()["results"]
            while (described := (await client.get("/model")).json())["steering"]["pending"]:
                await asyncio.sleep(0.005)
            return np.not_equal([item["class_id"] for item in results], main[hard]).sum(), described

        own, described = await send("?thresholds=0,0,0")
        assert (own, described["steering"]["answers"]) == (len(hard), 0)
        assert described["thresholds"] == [0.02, 0.02, 0]
        rounds = [await send() for _ in range(600 // len(hard))]
        return rounds, (await client.get("/metrics")).text

    options = {"max_disagreement": 0.02, "audit_rate": 1}
    rounds, metrics = in_process(Model.load(own_bundle), scenario, **options)
    changed, last = sum(count for count, _ in rounds), rounds[-1][1]
    state = last["steering"]
    assert state["changed"] == changed <= 0.02 * state["answers"] + state["slack"]
    assert state["bypassed"] > 0
    assert rounds[-1][0] == 0
    assert state["interval"][0] < changed / state["answers"] < state["interval"][1]
    assert f'dfbnet_steering_changed_total{{model="tiny-fp32"}} {changed:.1f}' in metrics
    assert f'dfbnet_threshold{{exit="1",model="tiny-fp32"}} {last["thresholds"][0]}' in metrics


def test_without_a_certificate_the_first_answer_is_the_main_streams(
    bundle, pixels, known_costs, in_process
):
    async def scenario(client):
        return [(await client.post("/classify", content=encode(pixels[0]))).json() for _ in "12"]

    first, second = in_process(Model.load(bundle), scenario, max_disagreement=0.02)
    assert (first["exit"], first["fused"], first["thresholds"]) == (3, False, [1, 1, 0])
    assert 0.99 < second["thresholds"][0] < 1


def test_it_takes_no_other_thresholds(bundle):
    with pytest.raises(DfbnetError, match="sets the thresholds itself"):
        Settings(bundles=[bundle], max_disagreement=0.02, main_only=True)


@pytest.mark.slow
def test_a_stretch_can_pass_the_bound_by_far_more_than_the_credit_holds(record):
    """As docs/bound.md warns. Answers that never change fill the credit first."""
    never_changed = EASY[~record.changed(record.decisions[0])[EASY]]
    runs = (run(record, never_changed, TREACHEROUS, seed=seed) for seed in range(100))
    assert any(result.worst_stretch > 1000 for result in runs)
