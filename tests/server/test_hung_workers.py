"""A worker that hangs is replaced, and no other."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import repeat

import grpc
import pytest
from probes import CLOSE, metric
from raw_grpc import CHECK

from dfbnet.engines.images.gpu_share import GpuShare
from dfbnet.server.core.decoding import Decoding
from dfbnet.server.listening import free_port
from dfbnet.server.settings import Settings
from dfbnet.server.workers import heartbeat
from dfbnet.server.workers.heartbeat import until_hung
from dfbnet.server.workers.messages import Pong
from helpers import encode, eventually, serving
from support.raw_http import post

WAITS_FOR_A_LOCK = "import threading; lock = threading.Lock(); lock.acquire(); lock.acquire()"
SPINS = "while True: pass"


def watch(pid, answers, **options):
    """A worker that gives these answers to pings, and then falls silent."""
    answers = iter(answers)

    async def ping():
        if (answer := next(answers, None)) is None:
            await asyncio.Future()
        return Pong(is_decoding_stalled=answer)

    settings = Settings(bundles=["unused"], **options)
    return asyncio.run(asyncio.wait_for(until_hung(pid, ping, settings), 60))


def verdict(program, answers=()):
    with subprocess.Popen([sys.executable, "-S", "-c", program]) as process:
        try:
            return watch(process.pid, answers, worker_timeout=0.05, deadline=0.1)
        finally:
            process.kill()


@pytest.fixture
def simulated(monkeypatch):
    """The verdict and its time, on a worker whose threads each get this share of a core."""
    now, sleep = 0, asyncio.sleep

    async def no_wait(seconds):
        nonlocal now
        now += seconds
        await sleep(0)

    def run(answers, share, threads=1, **options):
        monkeypatch.setattr(heartbeat, "_activity", lambda _: (now * share * threads, threads, 0))
        monkeypatch.setattr(asyncio, "sleep", no_wait)
        return watch(0, answers, **options), now

    return run


def test_a_silent_worker_gets_longer_if_it_is_running():
    assert verdict(WAITS_FOR_A_LOCK) == "has neither answered nor run for 0.05 s"
    assert verdict(SPINS, [False]) == "runs, but has not answered for 0.4 s"


@pytest.mark.parametrize("program", [WAITS_FOR_A_LOCK, SPINS])
def test_decoders_that_wait_or_run_for_ever_have_hung(program):
    assert "decoded none" in verdict(program, repeat(True))


def test_a_worker_that_answers_is_hung_only_if_its_decoders_stay_stalled(simulated):
    assert "decoded none" in simulated([True] * 130, share=1)[0]
    assert "not answered" in simulated([*[True] * 100, False, *[True] * 100], share=1)[0]


@pytest.mark.parametrize("answers", [repeat(True), [False]], ids=["decoding", "holding the GIL"])
@pytest.mark.parametrize(
    ("share", "threads", "deadline", "seconds"),
    [(1, 1, 30, 60), (1, 1, 600, 630), (0.1, 1, 30, 600), (0.25, 8, 30, 240)],
)
def test_a_slow_worker_gets_the_deadline_and_all_its_waits_for_a_core(
    simulated, answers, share, threads, deadline, seconds
):
    _, killed_at = simulated(answers, share, threads, deadline=deadline)
    assert killed_at == pytest.approx(seconds, abs=2)


@pytest.mark.parametrize(
    ("options", "seconds"), [({}, 120), ({"deadline": 600}, 600), ({"step_timeout": 5}, 5)]
)
def test_by_default_no_batch_has_hung_before_its_deadline(options, seconds):
    assert Settings(bundles=["unused"], **options).longest_step == seconds


def test_decoders_are_stalled_only_while_images_wait_and_none_begins():
    begun, may_end = threading.Semaphore(0), threading.Semaphore(0)

    def decode(image, to_gpu):
        begun.release()
        may_end.acquire(timeout=60)

    async def main():
        with closing(Decoding(1, GpuShare("cpu"))) as decoding:
            assert [decoding.is_stalled(), decoding.is_stalled()] == [False, False]
            decoded = asyncio.create_task(decoding.decode([b""] * 3, decode, kept=3))
            for is_any_left in (True, True, False):
                await asyncio.to_thread(begun.acquire)
                assert [decoding.is_stalled(), decoding.is_stalled()] == [False, is_any_left]
                may_end.release()
            await decoded

    asyncio.run(main())


@pytest.fixture(scope="module")
def client(bundle):
    port = free_port("127.0.0.1", 0)
    with serving(bundle, "--workers", 2, "--worker-timeout", 1, "--grpc-port", port) as client:
        client.grpc = f"127.0.0.1:{port}"
        yield client


@contextmanager
def paused(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@pytest.mark.slow
def test_a_pause_of_the_whole_server_or_of_the_owner_kills_no_worker(client):
    workers, log = client.server.workers(), client.server.log.read_text()
    for pids in ([client.server.pid, *workers], [client.server.pid]):
        with paused(*pids):
            time.sleep(1.5)
        time.sleep(0.3)
        assert {client.get("/health/live", headers=CLOSE).status_code for _ in range(8)} == {200}
    assert (client.server.workers(), client.server.log.read_text()) == (workers, log)


@pytest.mark.slow
def test_stopped_workers_are_replaced_and_new_connections_wait_for_that(client, pixels):
    server = client.server
    with (
        socket.create_connection(("127.0.0.1", server.port)) as upload,
        grpc.insecure_channel(client.grpc) as channel,
        ThreadPoolExecutor() as pool,
    ):
        upload.sendall(post("/classify", bytes(1001))[:-1])
        eventually(lambda: metric(client, "queue_bytes") == 1000)
        stopped = server.workers()
        for pid in stopped:
            os.kill(pid, signal.SIGSTOP)
        # A reload waits for every worker.
        os.kill(server.pid, signal.SIGHUP)
        answer = pool.submit(server.ask, "/classify", encode(pixels[0]))
        assert channel.unary_unary(CHECK)(b"", wait_for_ready=True, timeout=60) == b"\x08\x01"
        assert "label" in answer.result()
        eventually(lambda: metric(client, "queue_bytes") == 0)
    eventually(lambda: "Reloaded" in server.log.read_text())
    for pid in stopped:
        assert f"Worker {pid} has neither answered nor run for 1 s" in server.log.read_text()
    eventually(lambda: len(set(server.workers()) - set(stopped)) == 2)
