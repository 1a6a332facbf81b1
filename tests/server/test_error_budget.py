"""The error budget in a server: by default, and through reloads, restarts, kills and bad disks."""

import os
import shutil
import signal
import threading
from contextlib import ExitStack

import numpy as np
import pytest
from tritonclient import grpc, http

from dfbnet.engines import BackendError, Classifier, DfbnetError
from dfbnet.engines.budget import budget_file
from dfbnet.engines.bundle.files import cache_folder
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.model import Model
from dfbnet.server.listening import free_port
from dfbnet.server.settings import Settings
from helpers import certify_by_hand, encode, eventually, run_in_process, serving

OPEN, CLOSED = (0.02, 0.02, 0.0), [1, 1, 0]
COUNTS = ("answers", "audits", "changed", "credit", "slack")


@pytest.fixture
def certified(own_bundle, known_costs):
    certify_by_hand(own_bundle, OPEN, bound=0.02)
    return own_bundle


@pytest.fixture
def budgets():
    return cache_folder() / "budgets"


async def describe(client):
    return (await client.get("/model")).json()


async def send(client, pixels, times, query=""):
    files = [("file", encode(pixels))] * times
    return (await client.post(f"/classify/batch{query}", files=files)).json()["results"]


async def counts(client, pixels=None, times=0):
    if times:
        await send(client, pixels, times)
    budget = (await describe(client))["steering"]
    return {name: budget[name] for name in COUNTS}


@pytest.mark.usefixtures("even_draws")
def test_by_default_it_closes_its_exits_and_says_so(certified, hard, in_process, caplog):
    async def scenario(client):
        own = await send(client, hard.pixels, 5, "?thresholds=0,0,0")
        assert {(item["exit"], item["outside_bound"]) for item in own} == {(1, True)}
        assert (await describe(client))["thresholds"] == [*OPEN]
        rounds = [
            await send(client, hard.pixels, 200, "?thresholds=null,null,null") for _ in "1234"
        ]
        return rounds, await describe(client), (await client.get("/metrics")).text

    rounds, described, metrics = in_process(Model.load(certified), scenario)
    changed = np.array([[item["class_id"] != hard.class_id for item in one] for one in rounds])
    state = described["steering"]
    assert (state["answers"], state["outside_bound"], state["bound"]) == (800, 5, 0.02)
    assert (0 < changed.sum() < 200, changed[-1].any()) == (True, False)
    assert not any("outside_bound" in item for one in rounds for item in one)
    assert (state["bypassed"] > 0, state["bypassing"], described["thresholds"]) == (1, 1, CLOSED)
    assert state["interval"][0] <= changed.mean() <= state["interval"][1]
    assert state["alarm"] is described["audit"]["alarm"] is True
    assert caplog.text.count("have emptied its error budget") == 1
    for name, value in {
        "steering_changed_total": state["changed"],
        "steering_outside_bound_total": 5.0,
        "audit_alarm": 1.0,
        "time_saved_ratio": described["compute_saved"],
        "compute_saved_ratio": state["compute_saved"],
    }.items():
        assert f'dfbnet_{name}{{model="tiny-fp32"}} {value}' in metrics


@pytest.mark.slow
def test_a_kserve_reply_says_when_it_is_outside_the_bound(certified, hard):
    def reply(protocol, port, **parameters):
        batch = hard.pixels[None]
        tensor = protocol.InferInput("pixels", batch.shape, "UINT8").set_data_from_numpy(batch)
        with protocol.InferenceServerClient(f"127.0.0.1:{port}") as client:
            return client.infer("tiny-fp32", [tensor], parameters=parameters).get_response()

    with serving(certified, "--grpc-port", grpc_port := free_port("127.0.0.1", 0)) as server:
        port = server.base_url.port
        assert reply(http, port, thresholds="0,0,0")["parameters"] == {"outside_bound": True}
        assert reply(grpc, grpc_port, thresholds="0,0,0").parameters["outside_bound"].bool_param
        assert "parameters" not in reply(http, port)
        assert not reply(grpc, grpc_port).parameters


@pytest.mark.parametrize("option", [{"fixed_thresholds": True}, {"thresholds": "0.02,0.02,0"}])
def test_fixed_thresholds_opt_out(certified, hard, budgets, option):
    async def scenario(client):
        return await send(client, hard.pixels, 250), await describe(client)

    results, described = run_in_process("alone", Model.load(certified), scenario, **option)
    assert ({item["exit"] for item in results}, described["steering"]) == ({1}, None)
    assert not budgets.exists()
    with pytest.raises(DfbnetError, match="sets the thresholds itself"):
        Settings(bundles=[certified], max_disagreement=0.02, **option)


@pytest.mark.parametrize(
    ("proved", "starts_open"),
    [({"bound": 0.002}, True), ({"bound": 0.02}, False), ({"risk": "accuracy_loss"}, False)],
)
def test_it_never_starts_looser_than_the_bound(
    own_bundle, known_costs, caplog, proved, starts_open
):
    certify_by_hand(own_bundle, (0.5, 0.5, 0.0), **{"bound": 0.001} | proved)
    described = run_in_process("alone", Model.load(own_bundle), describe, max_disagreement=0.002)
    assert described["thresholds"] == ([0.5, 0.5, 0] if starts_open else CLOSED)
    assert ("its exits start closed" in caplog.text) != starts_open


def test_without_a_certificate_the_first_answer_is_the_full_models(
    bundle, pixels, known_costs, in_process
):
    async def scenario(client):
        return [(await client.post("/classify", content=encode(pixels[0]))).json() for _ in "12"]

    first, second = in_process(Model.load(bundle), scenario, max_disagreement=0.02)
    assert (first["exit"], first["fused"], first["thresholds"]) == (3, False, CLOSED)
    assert 0.99 < second["thresholds"][0] < 1


def test_exits_that_do_not_pay_are_bypassed_and_probed(own_bundle, pixels, monkeypatch):
    costs = Costs(np.array([2.0, 3, 4, 4]), 1)
    monkeypatch.setattr("dfbnet.engines.evaluation.savings.measure_costs", lambda *_: costs)
    certify_by_hand(own_bundle, (1.0, 1.0, 0.0))

    async def scenario(client):
        for _ in range(150):
            await send(client, pixels[0], 10)
        return (await describe(client))["steering"]

    state = run_in_process("alone", Model.load(own_bundle), scenario)
    # The time of 100 runs is lost within 40 answers. A request of ten then takes 1,500 to earn.
    assert state["answers"] - state["bypassed"] == 50


def test_it_holds_the_bound_with_no_memory_for_the_bypass(certified, hard, monkeypatch):
    def no_memory(*_):
        raise BackendError("out of memory")

    async def scenario(client):
        return [await send(client, hard.pixels, 250) for _ in "123"][-1]

    monkeypatch.setattr(Model, "load_full_model", no_memory)
    last = run_in_process("alone", Model.load(certified), scenario)
    assert {item["class_id"] for item in last} == {hard.class_id}


def test_it_outlasts_reloads_and_restarts_of_one_model(certified, replace_model, hard, in_process):
    async def first(client):
        spent = await counts(client, hard.pixels, 250)
        certify_by_hand(certified, (0.03, 0.02, 0.0), bound=0.02)
        await client.host.reload()
        assert await counts(client) == spent
        return spent

    async def with_another_model(client):
        kept = await counts(client)
        replace_model()
        await client.host.reload()
        return kept, await counts(client)

    spent = in_process(Model.load(certified), first)
    assert (spent["answers"], spent["credit"] < 5) == (250, True)
    kept, fresh = in_process(Model.load(certified), with_another_model, max_disagreement=0.02)
    assert (kept, fresh["answers"]) == (spent, 0)


def test_each_bound_has_its_own_budget(certified, hard):
    def answers(bound):
        model, scenario = Model.load(certified), lambda client: counts(client, hard.pixels, 1)
        return run_in_process("alone", model, scenario, max_disagreement=bound)["answers"]

    assert [answers(0.05), answers(0.05), answers(0.04), answers(0.05)] == [1, 2, 1, 3]


def test_each_replica_has_its_own_and_a_damaged_one_gives_no_balance(certified, budgets, caplog):
    def balance():
        return run_in_process("alone", Model.load(certified), counts)["credit"]

    assert balance() == 75
    (first,) = budgets.glob("*/1.json")
    first.with_name("2.json").write_text('{"state": 1')
    with budget_file.FileLock(first.with_suffix(".lock")):
        assert balance() == 0
    assert "cannot be resumed" in caplog.text
    assert balance() == 75


def test_replicas_keep_their_own_files_through_a_deletion_and_a_new_one_inherits_debts(
    certified, hard, budgets
):
    with Classifier.load(certified) as first, Classifier.load(certified) as second:
        shutil.rmtree(budgets)
        first.classify([hard.pixels] * 250)
        second.close()
    spent = first.error_budget["credit"]
    with ExitStack() as stack:
        replicas = [stack.enter_context(Classifier.load(certified)) for _ in range(3)]
        assert [item.error_budget["credit"] for item in replicas] == [spent, 75, spent]
    assert spent < 75


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_none_of_the_balance(certified):
    with Classifier.load(certified) as classifier:
        if not (child := os.fork()):
            os._exit(int(classifier.error_budget["credit"]))
        assert (os.waitpid(child, 0)[1], classifier.error_budget["credit"]) == (0, 75)


def test_a_cache_that_cannot_be_written_gives_no_balance(certified, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DFBNET_CACHE", str(tmp_path / "file"))
    assert run_in_process("alone", Model.load(certified), counts)["credit"] == 0


def test_a_folder_that_is_deleted_resets_nothing(certified, hard, budgets):
    async def scenario(client):
        spent = await counts(client, hard.pixels, 250)
        shutil.rmtree(budgets, ignore_errors=True)
        assert await counts(client) == spent
        return spent

    spent = run_in_process("alone", Model.load(certified), scenario)
    assert run_in_process("alone", Model.load(certified), counts) == spent


def test_a_disk_that_hangs_holds_no_answer_up(certified, hard, monkeypatch):
    is_hanging, is_over = threading.Event(), threading.Event()

    def hang(*_):
        is_hanging.set()
        is_over.wait()

    async def scenario(client):
        monkeypatch.setattr(budget_file, "write_atomically", hang)
        await send(client, hard.pixels, 250)
        assert is_hanging.wait(30)
        return await counts(client, hard.pixels, 250)

    monkeypatch.setattr(budget_file, "_CLOSE_SECONDS", 0.1)
    try:
        assert run_in_process("alone", Model.load(certified), scenario)["answers"] == 500
    finally:
        is_over.set()


@pytest.mark.slow
def test_a_server_that_was_killed_starts_closed(certified):
    with serving(certified) as client:
        assert client.get("/model").json()["steering"]["credit"] == 75
        os.kill(client.server.pid, signal.SIGKILL)
        eventually(lambda: os.waitid(os.P_PID, client.server.pid, os.WEXITED | os.WNOWAIT))
    with serving(certified) as client:
        assert client.get("/model").json()["thresholds"] == CLOSED
