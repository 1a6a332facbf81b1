"""Calls between the owner and a worker, with no models."""

import asyncio
import socket

import pytest

from dfbnet.engines import BackendError
from dfbnet.engines.model import Model
from dfbnet.server.core.errors import DeadlineError, UnknownModelError
from dfbnet.server.workers.link import Link
from dfbnet.server.workers.messages import (
    Done,
    FlushCounts,
    GetModelInfo,
    MetricsReply,
    ToOwner,
    ToWorker,
)
from dfbnet.server.workers.remote_host import RemoteHost
from helpers import run_in_process, running_service


def linked(scenario):
    """Runs `scenario(worker, owner, ended)`. The name of a call says what its handler does."""
    ended = []

    async def handle(message):
        try:
            match message.model:
                case "crash":
                    raise KeyError("a bug")
                case "refuse":
                    raise UnknownModelError("no model \udcff")
                case "garble":
                    return MetricsReply(object())
                case "hang":
                    await asyncio.Event().wait()
            return MetricsReply(message.model.encode())
        finally:
            ended.append(message.model)

    async def main():
        links = Link(ToWorker, None), Link(ToOwner, handle)
        for link, end in zip(links, socket.socketpair(), strict=True):
            await link.open(end)
        await asyncio.wait_for(scenario(*links, ended), 60)
        for link in links:
            link.close()

    asyncio.run(main())


def test_a_handler_that_raises_fails_only_its_own_call(caplog):
    async def scenario(worker, *_):
        worker.tell(GetModelInfo("crash"))
        with pytest.raises(RuntimeError, match="raised KeyError"):
            await worker.call(GetModelInfo("crash"), Done)
        with pytest.raises(RuntimeError, match="raised AttributeError"):
            await worker.call(GetModelInfo("garble"), MetricsReply)
        with pytest.raises(UnknownModelError, match="no model"):
            await worker.call(GetModelInfo("refuse"), Done)
        assert (await worker.call(GetModelInfo("x" * 10**6), MetricsReply)).text == b"x" * 10**6

    linked(scenario)
    assert caplog.text.count("KeyError: 'a bug'") == 2


def test_a_call_that_times_out_is_cancelled_at_the_other_end():
    async def scenario(worker, _, ended):
        with pytest.raises(DeadlineError, match=r"within 0\.05 s"):
            await worker.ask(GetModelInfo("hang"), Done, 0.05)
        while not ended:
            await asyncio.sleep(0.001)
        assert (await worker.call(GetModelInfo("next"), MetricsReply)).text == b"next"

    linked(scenario)


def test_calls_fail_and_release_what_they_hold_when_the_other_end_is_gone():
    async def scenario(worker, owner, _):
        released = []
        asyncio.get_running_loop().call_later(0.01, owner.close)
        for _ in range(2):
            with pytest.raises(BackendError, match="has ended"):
                await worker.call(GetModelInfo("hang"), Done, lambda: released.append(True))
        assert len(released) == 2

    linked(scenario)


def test_a_cancelled_request_with_no_good_image_gets_one_reply(bundle, known_costs):
    """A second reply would end the worker."""

    async def scenario():
        async with running_service(Model.load(bundle), "workers") as service:
            inferring = asyncio.create_task(service.host.models.find(None).infer([], None))
            # The call and its cancellation then go in one write.
            asyncio.get_running_loop().call_soon(inferring.cancel)
            await asyncio.wait([inferring])
            assert [await service.is_healthy() for _ in range(2)] == [True, True]

    asyncio.run(scenario())


def test_only_the_routes_that_show_counts_ask_the_workers(bundle, known_costs, monkeypatch):
    handle, asked = RemoteHost._handle, []

    def noted(host, message):
        asked.append(type(message).__name__)
        return handle(host, message)

    async def scenario(client):
        for path in ("/health/live", "/v2/health/ready", "/model", "/metrics"):
            assert (await client.get(path)).is_success

    monkeypatch.setattr(RemoteHost, "_handle", noted)
    run_in_process("workers", Model.load(bundle), scenario)
    assert asked == ["UseModels", "FlushCounts"]


def test_counts_that_come_late_are_in_a_later_reading(bundle, known_costs, monkeypatch):
    handle, may_answer = RemoteHost._handle, asyncio.Event()

    async def late(host, message):
        if isinstance(message, FlushCounts):
            await may_answer.wait()
        await handle(host, message)

    async def scenario(client):
        await client.get("/model")
        assert 'route="/model"' not in (await client.get("/metrics")).text
        may_answer.set()
        while not client.host.requests.statuses["/model", "200"]:
            await asyncio.sleep(0.001)

    monkeypatch.setattr(RemoteHost, "_handle", late)
    # A deadline for images is none for the metrics.
    run_in_process("workers", Model.load(bundle), scenario, deadline=0.05)
