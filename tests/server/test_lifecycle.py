"""Reloading and stopping."""

import os
import shutil
import signal
import socket
import sys
import threading
import time

import pytest

from dfbnet.engines.model import Model
from helpers import edit_manifest, encode, eventually, is_refused, run
from support.raw_http import post

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals and /proc")


def wait_for_log(client, text):
    eventually(lambda: text in client.server.log.read_text())


def test_sighup_takes_up_a_new_bundle_and_keeps_the_old_if_that_is_damaged(
    own_bundle, pixels, serving
):
    with serving(own_bundle) as client:
        edit_manifest(own_bundle, thresholds=[0, 0, 0])
        os.kill(client.server.pid, signal.SIGHUP)
        wait_for_log(client, "Reloaded tiny-fp32")
        segment = next(own_bundle.glob("segment-2.*"))
        segment.write_bytes(b"half")
        os.kill(client.server.pid, signal.SIGHUP)
        wait_for_log(client, f"the old bundles stay: {segment} is damaged")
        assert client.post("/classify", content=encode(pixels[0])).json()["thresholds"] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "driver_library"), [("alone", "pycuda"), ("workers", "cuda-bindings")], indirect=True
)
def test_reloads_leak_nothing_on_the_device_whether_they_work_or_fail(
    gpu, own_bundle, tmp_path, in_process
):
    other = shutil.copytree(own_bundle, tmp_path / "other")
    edit_manifest(other, name="other")

    async def scenario(client):
        host = client.host
        host.settings = host.settings.model_copy(update={"bundles": (own_bundle, other)})
        await host.reload()
        held = len(gpu.leaks())
        await host.reload()
        edit_manifest(other, format_version=99)
        await host.reload()
        assert len(gpu.leaks()) == held
        assert sum(thread.name == "dfbnet-chain" for thread in threading.enumerate()) == 2
        return host.reloads, (await client.get("/model")).json()["models"]

    reloads, models = in_process(Model.load(own_bundle), scenario, audit_rate=0.5)
    assert (reloads, models) == ({"ok": 2, "failed": 1}, ["tiny-fp32", "other"])


@pytest.mark.slow
def test_sigterm_answers_a_request_that_is_still_uploading(bundle, pixels, serving):
    request = post("/classify", encode(pixels[0]))
    with serving(bundle) as client:
        with socket.create_connection(("127.0.0.1", client.server.port), timeout=60) as connection:
            connection.sendall(request[:-10])
            while "dfbnet_queue_bytes 0.0" in client.get("/metrics").text:
                time.sleep(0.01)
            os.kill(client.server.pid, signal.SIGTERM)
            eventually(lambda: is_refused(client.server.port))
            connection.sendall(request[-10:])
            assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for_log(client, "after accepting 1 requests")


@pytest.mark.slow
def test_mixed_traffic_reloads_and_a_shutdown_lose_and_confuse_nothing(bundle):
    options = ("--requests", 1000, "--seconds", 1, "--reloads", 2)
    lines = run("benchmarks/endurance.py", bundle, *options).stdout.splitlines()
    counts = dict(line.split()[:2] for line in lines if line.startswith("  "))
    assert int(counts["right"]) + int(counts["abandoned"]) == 1000
    assert (int(counts["accepted"]) > 0, counts["lost"], counts["dropped"]) == (True, "0", "0")
