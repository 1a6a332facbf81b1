"""What one connection, or a few, may do to a real server."""

import gzip
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest
from probes import peak_megabytes

import helpers
from dfbnet.engines.model import Model
from dfbnet.server.core import inputs
from helpers import encode, eventually
from support.raw_http import post

H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk"


@pytest.fixture(scope="module")
def server(bundle, serving):
    with serving(bundle, "--max-queue-mib", 48) as client:
        yield client


@pytest.fixture(scope="module")
def one_connection(bundle):
    options = ("--max-connections", 1, "--upload-timeout", 1, "--keep-alive", 3600)
    with helpers.serving(bundle, *options) as client:
        client.close()
        yield client


@pytest.fixture(scope="module")
def png(pixels):
    return encode(pixels[0])


def connect(client, timeout=60):
    return socket.create_connection(("127.0.0.1", client.server.port), timeout=timeout)


def reply_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


@pytest.mark.slow
def test_a_client_that_pipelines_is_made_to_wait(server, png):
    before, burst = peak_megabytes(server), post("/classify", png) * 1000
    with connect(server, timeout=1) as connection, pytest.raises(TimeoutError):
        for _ in range(400):
            connection.sendall(burst)
    assert server.post("/classify", content=png).status_code == 200
    assert peak_megabytes(server) - before < 30


def test_pipelined_requests_are_all_answered_in_order(server, png):
    numbers = range(1, 200)
    requests = (post("/classify", png + bytes(300 * n), f"X-Request-ID: n{n}") for n in numbers)
    last = b"GET /health/live HTTP/1.1\r\nConnection: close\r\n\r\n"
    with connect(server) as connection, ThreadPoolExecutor(1) as reader:
        received = reader.submit(connection.makefile("rb").read)
        connection.sendall(b"".join(requests) + last)
        replies = received.result().split(b"HTTP/1.1 200")[1:-1]
    assert [b"x-request-id: n%d\r" % n in r for n, r in zip(numbers, replies, strict=True)] == [
        True
    ] * len(numbers)


@pytest.mark.parametrize(
    "start",
    [
        b"GET /model HTTP/1.1\r\nX-Long: ",
        b"GET /model?",
        b"POST /classify HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nTrailer: ",
    ],
)
def test_headers_without_end_are_refused(server, start):
    with connect(server) as connection:
        connection.sendall(start + b"a" * 80_000)
        status, body = reply_on(connection)
    assert (status, body["error"]["code"]) == (431, "headers_too_large")
    assert server.get("/model", headers={"Cookie": "a" * 60_000}).status_code == 200


def test_an_offer_of_http_2_is_declined_on_any_request(server, png):
    with connect(server) as connection:
        for headers in ((), (H2C,), (H2C,), ()):
            connection.sendall(post("/classify", png, *headers))
            assert reply_on(connection)[0] == 200


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"POST /classify HTTP/1.0\r\nContent-Length: 40000000\r\n\r\n", 413),
        (b"POST /other HTTP/1.1\r\nConnection: close\r\nContent-Length: 40000000\r\n\r\n", 404),
        (b"POST /classify HTTP/1.1\r\nContent-Length: many\r\n\r\n", 400),
        (b"POST /classify HTTP/1.1\r\nX-Long: ", 431),
    ],
)
def test_a_client_that_sends_all_before_it_reads_gets_an_early_refusal(server, head, status):
    with connect(server) as connection:
        connection.sendall(head + b"a" * 40_000_000)
        assert reply_on(connection)[0] == status
        assert connection.recv(1) == b""


def test_a_client_that_expects_100_continue_gets_it_before_it_sends_the_body(server, png):
    with connect(server) as connection:
        connection.sendall(post("/classify", png, "Expect: 100-continue")[: -len(png)])
        assert connection.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(png)
        assert reply_on(connection)[0] == 200


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET /health/live HTTP/1.1\r\n\r\nGET /he",
        b"POST /other HTTP/1.1\r\nContent-Length: 9\r\n\r\n",
        b"POST /other HTTP/1.0\r\nContent-Length: 9\r\n\r\n",
        b"GET /assets/swagger-ui-bundle.js HTTP/1.1\r\n\r\n" * 100,
    ],
    ids=["silent", "half a head", "refused", "refused and closed", "never reads"],
)
@pytest.mark.slow
def test_a_stalled_client_loses_its_connection(one_connection, sent):
    def another_is_served():
        with connect(one_connection) as other:
            other.sendall(b"GET /health/live HTTP/1.1\r\n\r\n")
            status = reply_on(other)[0]
            other.shutdown(socket.SHUT_WR)
            other.recv(1)
        return status == 200

    eventually(another_is_served)
    with connect(one_connection) as stalled:
        stalled.sendall(sent)
        eventually(another_is_served)


@pytest.mark.slow
def test_connections_past_the_limit_are_told_so(bundle, serving, mode):
    with serving(bundle, "--max-connections", 2) as client, ExitStack() as stack:
        statuses = []
        # Enough to fill each worker, however the kernel deals them out.
        for _ in range(60):
            connection = stack.enter_context(connect(client))
            connection.sendall(b"GET /health/live HTTP/1.1\r\n\r\n")
            statuses.append(reply_on(connection)[0])
        accepted = 4 if mode == "workers" else 2
        assert sorted(statuses) == [200] * accepted + [503] * (60 - accepted)
        stack.close()
        eventually(lambda: client.get("/health/live").is_success)


@pytest.mark.slow
def test_compressed_bodies_count_as_they_inflate(server, png):
    before, bomb = peak_megabytes(server), gzip.compress(b" " * 30 * 2**20)

    def send(_):
        headers = {"Content-Encoding": "gzip"}
        return server.post("/v2/models/tiny-fp32/infer", content=bomb, headers=headers).status_code

    with ThreadPoolExecutor(30) as clients:
        assert set(clients.map(send, range(30))) <= {400, 503}
    assert peak_megabytes(server) - before < 300
    assert server.post("/classify", content=png).status_code == 200


@pytest.mark.slow
def test_a_client_that_does_not_read_cannot_hold_up_a_shutdown(bundle, serving):
    with serving(bundle, "--upload-timeout", 1, "--deadline", 1) as client, connect(client, 1) as c:
        with suppress(TimeoutError, ConnectionError):
            c.sendall(b"GET /openapi.json HTTP/1.1\r\n\r\n" * 5000)
        os.kill(client.server.pid, signal.SIGTERM)
        deadline = time.monotonic() + 60
        while "Stopped" not in client.server.log.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.parametrize("error", [MemoryError(), OSError(24, "Too many open files")])
@pytest.mark.parametrize("place", ["PIL.Image.open", f"{inputs.__name__}.to_pixels"])
def test_a_shortage_is_a_503_and_no_fault_of_the_image(
    bundle, png, monkeypatch, error, place, in_process
):
    def fail(*_, **__):
        raise error

    async def scenario(client):
        monkeypatch.setattr(place, fail)
        return await client.post("/classify/batch", files={"file": png})

    response = in_process(Model.load(bundle), scenario)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "out_of_resources")
