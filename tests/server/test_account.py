"""One account for each replica: across reloads, restarts and kills."""

import asyncio
import os
import signal

import pytest

from dfbnet.engines.audit.controller import Controller
from dfbnet.engines.audit.ledger import Ledger
from dfbnet.engines.model import Model
from helpers import certify_by_hand, encode, eventually, run_in_process, serving

OPEN = (0.02, 0.02, 0.0)
COUNTS = ("answers", "audits", "changed", "credit", "slack")


@pytest.fixture
def hard(pixels, scores):
    """A file that exit 1 answers otherwise."""
    return encode(pixels[(scores[0].argmax(axis=1) != scores[2].argmax(axis=1)).argmax()])


async def account(client, send=b"", times=0):
    for _ in range(times):
        assert (await client.post("/classify", content=send)).status_code == 200
    while (steering := (await client.get("/model")).json()["steering"])["pending"]:
        await asyncio.sleep(0.005)
    return {name: steering[name] for name in COUNTS}


def test_it_outlasts_reloads_and_restarts_of_one_model(
    own_bundle, replace_model, hard, known_costs, tmp_path, in_process
):
    certify_by_hand(own_bundle, OPEN)
    options = {"max_disagreement": 0.05, "audit_rate": 1, "sample_folder": tmp_path / "sample"}

    async def first(client):
        spent = await account(client, hard, 20)
        certify_by_hand(own_bundle, (0.03, 0.02, 0.0))
        await client.host.reload()
        assert await account(client) == spent
        return spent

    async def with_another_model(client):
        kept = await account(client)
        replace_model()
        await client.host.reload()
        return kept, await account(client)

    spent = in_process(Model.load(own_bundle), first, **options)
    assert spent["answers"] == 20 > spent["audits"] == spent["changed"] > 0
    assert spent["credit"] == pytest.approx(160 - spent["changed"] + 20 * 0.93 * 0.05)
    kept, fresh = in_process(Model.load(own_bundle), with_another_model, **options)
    assert (kept, fresh["answers"]) == (spent, 0)


def test_another_bound_is_another_account(own_bundle, hard, known_costs, tmp_path):
    def answers(bound):
        options = {"max_disagreement": bound, "sample_folder": tmp_path / "sample"}
        model = Model.load(own_bundle)
        return run_in_process("alone", model, lambda c: account(c, hard, 1), **options)["answers"]

    assert [answers(0.05), answers(0.05), answers(0.04)] == [1, 2, 1]


def test_audits_that_were_cut_off_count_as_changed(tmp_path):
    ledger, controller = Ledger(tmp_path), Controller(0.02, (0.1, 1.1), (0.9, 0), 0.25, flags=1)
    ledger.account = controller.account
    while not controller.note_answer(0, 1):
        pass
    ledger.close()
    found = (again := Ledger(tmp_path)).account
    again.close()
    assert (found.pending, found.changed, found.flags[0].lost) == (0, 4, 4)
    assert found.credit == pytest.approx(controller.account.credit - 4)


def test_each_replica_has_its_own_and_a_damaged_one_gives_no_credit(
    own_bundle, known_costs, tmp_path, caplog
):
    certify_by_hand(own_bundle, OPEN)
    state = tmp_path / "for-tiny-fp32" / ".dfbnet"
    other_replica = Ledger(state)
    (state / "account-2.json").write_text('{"credit": 1')
    options = {"max_disagreement": 0.05, "sample_folder": tmp_path}
    assert run_in_process("alone", Model.load(own_bundle), account, **options)["credit"] == 0
    assert "account-2.json is damaged" in caplog.text
    other_replica.close()
    assert (state / "account-1.json").read_text() == ""


@pytest.mark.parametrize(("certified", "left"), [((0.9, 0), 160), (None, 0)])
def test_new_exits_do_not_inherit_a_full_bucket(certified, left):
    old = Controller(0.02, [1], None)
    for _ in range(40_000):
        old.note_bypassed()
    new = Controller(0.02, (0.1, 1.1), certified, account=old.account)
    new.start_new_exits()
    assert (new.account.credit, new.account.answers, new.slack) == (left, 40_000, old.slack)
    assert new.thresholds() == certified


@pytest.mark.slow
def test_a_kill_loses_no_change(own_bundle, hard, tmp_path):
    certify_by_hand(own_bundle, OPEN)
    flags = ("--max-disagreement", 0.05, "--audit-rate", 1, "--sample-folder", tmp_path / "sample")
    with serving(own_bundle, *flags) as client:
        exits = [client.post("/classify", content=hard).json()["exit"] for _ in range(30)]
        os.kill(client.server.pid, signal.SIGKILL)
        eventually(lambda: os.waitid(os.P_PID, client.server.pid, os.WEXITED | os.WNOWAIT))
    with serving(own_bundle, *flags) as client:
        assert client.get("/model").json()["steering"]["changed"] == exits.count(1) > 0
