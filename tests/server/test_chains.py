"""Several chains for one model, and a step that never ends."""

import asyncio
import threading

import numpy as np
import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.server.settings import Settings
from helpers import encode, eventually


def hold_up(model, monkeypatch):
    """Its next launch waits for the event that this returns."""
    workspace, release = model.chain.workspace, threading.Event()
    launch = workspace.launch
    monkeypatch.setattr(workspace, "launch", lambda *step: release.wait(60) and launch(*step))
    return release


def test_a_second_chain_on_the_gpu_answers_while_the_first_is_busy(
    gpu, bundle, pixels, scores, known_costs, monkeypatch, in_process
):
    model = Model.load(bundle, backend="onnxruntime", device=0)
    release = hold_up(model, monkeypatch)

    async def scenario(client):
        async def ask(image):
            reply = await client.post("/classify?thresholds=1,1,0", content=encode(image))
            return reply.json()["confidence"]

        first = asyncio.create_task(ask(pixels[0]))
        while model.chain.step_started is None:
            await asyncio.sleep(0.001)
        second = await ask(pixels[1])
        assert not first.done()
        release.set()
        return [await first, second], (await client.get("/metrics")).text

    confidences, metrics = in_process(model, scenario, device=(0, 0))
    np.testing.assert_allclose(confidences, scores[2, :2].max(axis=1), atol=1e-3)
    assert 'dfbnet_batch_size_count{model="tiny-fp32",segment="3"} 2.0' in metrics


def test_a_step_that_hangs_fails_health_and_does_not_hold_up_the_stop(
    bundle, pixels, known_costs, monkeypatch, in_process
):
    model = Model.load(bundle)
    release = hold_up(model, monkeypatch)

    async def scenario(client):
        assert (await client.get("/health/live")).status_code == 200
        expired = await client.post("/classify", content=encode(pixels[0]))
        assert expired.json()["error"]["code"] == "deadline_exceeded"
        eventually(lambda: model.chain.step_started)
        assert (await client.get("/model")).json()["step_seconds"] > 0
        while (await client.get("/v2/health/ready")).is_success:
            await asyncio.sleep(0.01)
        return await client.get("/health/live"), await client.post("/classify", content=b"any")

    for reply in in_process(model, scenario, deadline=0.2, step_timeout=0.3):
        assert (reply.status_code, "hangs" in reply.text) == (503, True)
    assert model.chain.step_started is not None
    release.set()


def test_gpus_and_the_cpu_cannot_be_mixed(bundle):
    with pytest.raises(DfbnetError, match="not both"):
        Settings(bundles=[bundle], device=(0, "cpu"))
