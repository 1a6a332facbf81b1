"""Several workers around one owner, as real processes."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from probes import CLOSE, is_running, metric

from dfbnet.server.settings import Limits
from dfbnet.server.workers.slots import Slots
from helpers import encode, eventually, forcing, reference_answer, run, serving
from support.raw_http import post


def classify(client, image, **options):
    return client.post("/classify", content=encode(image), params=options, headers=CLOSE)


@pytest.fixture(scope="module")
def client(bundle):
    with serving(bundle, "--workers", 2, "--device", "cpu,cpu", "--max-queue-mib", 1) as client:
        yield client


def test_each_request_gets_its_own_answer_and_all_are_counted_once(client, pixels, scores):
    def ask(number):
        thresholds = forcing(number % 4)
        answer = classify(client, pixels[number], thresholds=str([*thresholds]), top_k=6).json()
        exit_number, fused, expected = reference_answer(scores[:, number], thresholds)
        assert (answer["exit"], answer["fused"]) == (exit_number, fused)
        assert answer["thresholds"] == [*thresholds]
        by_class = sorted(answer["top"], key=lambda entry: entry["class_id"])
        np.testing.assert_allclose([e["probability"] for e in by_class], expected, atol=1e-4)

    names = ("answers_total", 'requests_total{route="/classify"', "batch_size_count")
    before = [metric(client, name) for name in names]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(ask, range(len(pixels))))
    eventually(lambda: metric(client, names[1]) - before[1] == len(pixels))
    assert metric(client, names[0]) - before[0] == len(pixels)
    assert client.get("/model").json()["device"] == "cpu, cpu"


def test_errors_come_through_as_in_one_process(client, pixels):
    files = [("files", encode(pixels[0])), ("files", b"junk")]
    good, bad = client.post("/classify/batch", files=files).json()["results"]
    assert ("label" in good, bad["error"]["code"]) == (True, "bad_image")
    assert client.post("/classify", content=b"junk").status_code == 400
    assert classify(client, pixels[0], thresholds="1").status_code == 400
    assert client.get("/model", params={"model": "other"}).status_code == 404


def test_the_queue_is_the_whole_servers_and_a_killed_worker_gives_its_share_back(client, pixels):
    server, head = client.server, post("/classify", bytes(2**20 + 1))
    with socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(head[:-1])
        eventually(lambda: metric(client, "queue_bytes") == 2**20)
        assert {classify(client, pixels[0]).status_code for _ in range(12)} == {503}
        killed = server.workers()
        for pid in killed:
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: server.log.read_text().count("is being replaced") == 2)
        assert {classify(client, pixels[0]).status_code for _ in range(12)} == {200}
    assert len(set(server.workers()) - set(killed)) == 2
    descriptors = Path(f"/proc/{server.pid}/fd").iterdir()
    memory = {path.stat().st_ino for path in descriptors if "memfd" in str(path.resolve())}
    # The queue's usage, and each worker's slots for pixels and for JPEGs.
    assert len(memory) == 5


@pytest.mark.slow
def test_a_second_server_cannot_join_the_port(client, bundle):
    options = ("--workers", 2, "--port", client.server.port)
    assert "already in use" in run("dfbnet", "serve", bundle, *options, status=1).stderr


@pytest.mark.slow
def test_a_reload_to_larger_images_loses_no_request(own_bundle, replace_model, pixels, tmp_path):
    options = ("--workers", 2, "--audit-rate", 1, "--sample-folder", tmp_path, "--sample-rate", 1)
    with serving(own_bundle, *options) as client, ThreadPoolExecutor(4) as pool:
        for image in pixels[:10]:
            classify(client, image)
        assert client.server.finished_audit()["sampled"] == 10
        assert list(tmp_path.glob("for-*/*.png"))
        replace_model()

        def until_it_has_switched(image):
            deadline = time.monotonic() + 60
            while len(classify(client, image, top_k=9).json()["top"]) != 4:
                assert time.monotonic() < deadline

        asking = pool.map(until_it_has_switched, pixels[:4])
        os.kill(client.server.pid, signal.SIGHUP)
        list(asking)
        eventually(lambda: "Reloaded" in client.server.log.read_text())
        assert {len(classify(client, image).json()["top"]) for image in pixels[:12]} == {4}


@pytest.mark.slow
def test_with_the_owner_go_the_workers_and_all_shared_memory(bundle, pixels):
    before = set(Path("/dev/shm").iterdir())
    with serving(bundle, "--workers", 2) as client:
        assert classify(client, pixels[0]).status_code == 200
        workers = client.server.workers()
        os.kill(client.server.pid, signal.SIGKILL)
        eventually(lambda: not is_running(client.server.pid))
        with suppress(httpx.TransportError):
            assert client.get("/health/live").status_code == 503
        eventually(lambda: not any(map(is_running, workers)))
    assert set(Path("/dev/shm").iterdir()) == before


@pytest.mark.slow
def test_work_that_expires_in_a_stopped_owner_is_dropped_and_its_slots_come_back(bundle, pixels):
    options = ("--workers", 2, "--deadline", 1, "--max-queue", 2, "--max-images", 1)
    with serving(bundle, *options) as client:
        with ExitStack() as stack:
            os.kill(client.server.pid, signal.SIGSTOP)
            stack.callback(os.kill, client.server.pid, signal.SIGCONT)
            codes = [
                client.post("/classify", content=encode(image)).json()["error"]["code"]
                for image in pixels[:3]
            ]
        assert codes == ["deadline_exceeded", "deadline_exceeded", "overloaded"]
        eventually(lambda: client.post("/classify", content=encode(pixels[0])).is_success)
        assert metric(client, "answers_total") == 1


@pytest.mark.slow
def test_mixed_traffic_a_kill_reloads_and_a_shutdown_confuse_nothing(bundle):
    options = ("--requests", 1000, "--seconds", 1, "--reloads", 2, "--workers", 2)
    lines = run("benchmarks/endurance.py", bundle, *options).stdout.splitlines()
    counts = dict(line.split()[:2] for line in lines if line.startswith("  "))
    assert int(counts["right"]) + int(counts["abandoned"]) + int(counts["unanswered"]) == 1000
    # One for each connection that the killed worker had.
    assert 0 < int(counts["unanswered"]) <= 64
    assert (int(counts["accepted"]) > 0, counts["lost"], counts["dropped"]) == (True, "0", "0")


@pytest.mark.slow
def test_workers_serve_under_a_file_size_limit_and_name_it_when_it_is_reached(
    bundle, pixels, tmp_path
):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    (tmp_path / "sitecustomize.py").write_text(limit)
    with serving(bundle, "--workers", 2, PYTHONPATH=str(tmp_path)) as client:

        def batch(count):
            return client.post("/classify/batch", files=[("file", encode(pixels[0]))] * count)

        # An image has 432 bytes.
        assert len(batch(115).json()["results"]) == 115
        error = batch(116).json()["error"]
        assert (error["code"], "ulimit -f" in error["message"]) == ("out_of_resources", True)
        assert classify(client, pixels[0]).status_code == 200


def test_slots_of_any_sizes_never_overlap_and_are_used_again():
    limits, random = Limits(max_queue=40, max_images=1), np.random.default_rng(0)
    with closing(Slots(limits)) as ours:
        theirs, taken = Slots(limits, ours.descriptor), []
        for number in range(500):
            size = int(random.choice([3, 5000]))
            slots = [theirs.take(size) for _ in range(random.integers(5))]
            for slot in slots:
                theirs.pixels(slot, (size,))[:] = number % 256
            taken.append((slots, size, number % 256))
            if len(taken) == 10:
                slots, size, value = taken.pop(random.integers(10))
                assert all((ours.pixels(slot, (size,)) == value).all() for slot in slots)
                for slot in slots:
                    theirs.free(slot, size)
        assert os.fstat(ours.descriptor).st_size <= 2 * 40 * 5003
