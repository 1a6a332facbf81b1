"""Limits, overload, and requests that no one waits for any more."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.row import ImageRow
from dfbnet.engines.runtime.scheduler import Scheduler
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.server.core.admission import Admission
from dfbnet.server.core.errors import OverloadedError
from dfbnet.server.settings import Limits
from helpers import encode, forcing, run
from support.raw_http import post

KEY = {"Authorization": "Bearer open sesame"}


@pytest.fixture(scope="module")
def strict(bundle, serving):
    limits = {"max-body-mib": 0.01, "max-pixels": 400, "max-images": 2, "max-json-depth": 3}
    limits |= {"max-queue": 3, "upload-timeout": 2}
    options = [f"--{name}={value}" for name, value in limits.items()]
    with serving(bundle, *options, "--log-json", DFBNET_API_KEY="open sesame") as client:
        client.headers.update(KEY)
        yield client


@pytest.fixture(scope="module")
def png(pixels):
    return encode(pixels[0])


def begin(client, request):
    connection = socket.create_connection(("127.0.0.1", client.server.port), timeout=60)
    connection.sendall(request)
    return connection


def metrics_of(text):
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {(s.name, *s.labels.values()): s.value for s in samples}


@pytest.mark.parametrize(
    ("url", "parts", "status", "cause"),
    [
        ("/classify", {"content": bytes(11_000)}, 413, "over 0.01 MiB"),
        ("/classify", {"content": [bytes(6000)] * 2}, 413, "over 0.01 MiB"),
        ("/classify", {"content": encode(np.zeros((21, 20), np.uint8))}, 413, "400 pixels"),
        ("/classify/batch", {"json": {"images": [""] * 3}}, 413, "at most 2 images"),
        ("/classify/batch", {"files": [("file", b"x")] * 3}, 413, "at most 2 images"),
        ("/classify", {"json": {"image": "", "thresholds": [[[0]]]}}, 400, "more than 3 deep"),
        ("/classify", {"json": {"image": "", "thresholds": [0] * 999}}, 413, "too many values"),
        ("/classify", {"json": {"image": "", "model": '[[[["[[['}}, 404, "no model"),
        ("/classify", {"json": {"image": "http://127.0.0.1/cat.png"}}, 400, "never fetches"),
    ],
)
def test_each_limit_names_itself(strict, url, parts, status, cause):
    response = strict.post(url, **parts)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)


def test_a_declared_size_is_refused_before_any_body_comes(strict):
    head = post("/classify", bytes(20_000), "X-API-Key: open sesame")[:-20_000]
    with begin(strict, head) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.slow
def test_stalled_uploads_time_out_and_keep_no_one_waiting(strict, png):
    whole = post("/classify", png, "X-API-Key: open sesame")
    with ExitStack() as stack:
        cuts = (-10, -len(png), 30) * 4
        stalled = [stack.enter_context(begin(strict, whole[:cut])) for cut in cuts]
        assert strict.post("/classify", content=png).status_code == 200
        assert {connection.recv(4096)[9:12] for connection in stalled} == {b"408"}


def test_the_key_guards_all_but_health_and_the_page(strict, png):
    for wrong in ("", "Bearer", "Bearer open", "Basic open sesame"):
        for method, url in [
            ("POST", "/classify"),
            *(("GET", u) for u in ("/model", "/metrics", "/v2")),
        ]:
            assert strict.request(method, url, headers={"Authorization": wrong}).status_code == 401
    for url in ("/", "/page/page.js", "/health/ready", "/v2/health/live"):
        assert strict.get(url, headers={"Authorization": ""}).status_code == 200


def test_logs_are_json_with_the_requests_id(strict, png):
    given = strict.post("/classify", content=png, headers={"X-Request-ID": "order-17"})
    made = strict.get("/a%0Ab", headers={"X-Request-ID": "not <usable>"})
    lines = [json.loads(line) for line in strict.server.log.read_text().splitlines()]
    by_id = {line.get("request_id"): line for line in lines}
    assert given.headers["x-request-id"] == "order-17"
    assert (by_id["order-17"]["path"], by_id["order-17"]["status"]) == ("/classify", 200)
    assert by_id[made.headers["x-request-id"]]["path"] == "/a\nb"
    assert "sesame" not in strict.server.log.read_text()


@pytest.mark.slow
def test_a_senseless_limit_is_refused_by_name(bundle):
    assert "--max-queue: " in run("dfbnet", "serve", bundle, "--max-queue", 0, status=1).stderr


def test_work_is_refused_once_it_could_not_meet_the_deadline():
    now = 0.0
    admission = Admission(Limits(deadline=100), clock=lambda: now)
    for _ in range(500):
        # A batch and a single image, which finish together.
        with admission.working_on(255), admission.working_on(1):
            now += 25.6
        now += 60
    with admission.working_on(300), admission.admit(0):
        pass
    with admission.working_on(370), pytest.raises(OverloadedError, match="deadline"):
        admission.admit(0)


def test_a_batch_of_huge_images_causes_no_false_overload():
    now = 0.0
    admission = Admission(Limits(), clock=lambda: now)
    with admission.working_on(256):
        for _ in range(100):
            with admission.working_on(1):
                now += 0.25
                admission.note_decoded(64_000_000 * (_ % 2))
    for _ in range(100):
        with admission.working_on(1):
            now += 0.001
    with admission.working_on(200), admission.admit(0):
        assert admission.queue.accepted == 1


def test_the_queue_is_bounded_in_bytes_but_a_lone_request_fits():
    admission = Admission(Limits(max_queue=2, max_queue_mib=1))
    with admission.admit(2**21) as alone:
        alone.grow(images=9, bytes_=2**21)
    with admission.admit(2**20) as first:
        first.grow(bytes_=2**19)
        with pytest.raises(OverloadedError):
            admission.admit(2**19 + 1)
        with admission.admit(0) as chunked, pytest.raises(OverloadedError):
            chunked.grow(bytes_=2**19 + 1)
        assert admission.queue.held() == (0, 2**19)
    assert admission.queue.held() == (0, 0)


def held_up(model, monkeypatch):
    """Makes the device wait until the event is set. Also returns the size of each launch."""
    launch, release, launches = model.chain.workspace.launch, threading.Event(), []

    def slow_launch(segment, rows):
        launches.append(len(rows))
        assert release.wait(60)
        launch(segment, rows)

    monkeypatch.setattr(model.chain.workspace, "launch", slow_launch)
    return release, launches


async def cancellations_heard(client):
    """A worker's calls reach the owner in order, so a round trip waits for the earlier ones."""
    assert (await client.get("/health/live")).is_success


def test_an_expired_request_is_told_so_and_never_computed(
    bundle, png, known_costs, monkeypatch, in_process
):
    model = Model.load(bundle)
    release, launches = held_up(model, monkeypatch)

    async def scenario(client):
        late = [await client.post("/classify?thresholds=1,1,1", content=png) for _ in range(2)]
        await cancellations_heard(client)
        release.set()
        return late

    for response in in_process(model, scenario, deadline=1):
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert response.json()["error"]["code"] == "deadline_exceeded"
    assert launches == [1]


def test_a_request_whose_client_has_gone_is_never_computed(
    bundle, png, known_costs, monkeypatch, in_process
):
    model = Model.load(bundle)
    release, launches = held_up(model, monkeypatch)
    submit, submitted = model.chain.submit, []
    monkeypatch.setattr(model.chain, "submit", lambda rows: submitted.append(submit(rows)))

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.01)

    async def scenario(client):
        staying = asyncio.create_task(client.post("/classify?thresholds=0,0,0", content=png))
        await until(lambda: launches)
        incoming, sent = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": png})
        scope = {"type": "http", "method": "POST", "path": "/classify", "query_string": b""}
        leaving = asyncio.create_task(client.app({**scope, "headers": []}, incoming.get, sent.put))
        await until(lambda: len(submitted) == 2)
        incoming.put_nowait({"type": "http.disconnect"})
        await leaving
        await cancellations_heard(client)
        release.set()
        return (await staying).status_code, (await sent.get())["status"]

    assert in_process(model, scenario) == (200, 499)
    assert launches == [1]


def test_survivors_are_safe_when_a_whole_new_batch_is_unwanted(bundle, pixels, scores):
    workspace = Model.load(bundle).chain.workspace
    chain = Chain(workspace, ONE_LABEL, Scheduler(workspace.batches, workspace.waste, min_wait=60))
    rows = [ImageRow(image, forcing(2), lambda _: None) for image in pixels[:2]]
    unwanted = ImageRow(pixels[5], forcing(0), lambda _: None, unwanted=True)
    for row in (rows[0], unwanted, rows[1]):
        chain.submit([row])
        chain.run(until=iter([False, False, True]).__next__)
    chain.run()
    np.testing.assert_allclose([row.answer() for row in rows], scores[2, :2], atol=1e-4)
    assert unwanted.scores == []


def test_scores_that_overflow_fail_only_their_own_image(
    bundle, png, known_costs, monkeypatch, in_process
):
    model = Model.load(bundle)
    collect = model.chain.workspace.collect

    def overflowing():
        segment, rows, scores = collect()
        scores[0] = np.nan
        return segment, rows, scores

    monkeypatch.setattr(model.chain.workspace, "collect", overflowing)

    async def scenario(client):
        batch = await client.post("/classify/batch?thresholds=0,0,0", files=[("file", png)] * 2)
        return batch.json()["results"], await client.post("/classify", content=png)

    (bad, good), alone = in_process(model, scenario)
    assert (bad["error"]["code"], good["exit"], alone.status_code) == ("non_finite_scores", 1, 422)


def test_metrics_count_what_happened(bundle, png, in_process):
    async def scenario(client):
        await client.post("/classify/batch?thresholds=0,0,0", files=[("file", png)] * 3)
        await client.post("/classify?thresholds=1,1,1", content=png)
        await client.post("/classify", content=b"junk")
        await client.get("/anything")
        return metrics_of((await client.get("/metrics")).text)

    found = in_process(Model.load(bundle), scenario)
    expected = {
        ("dfbnet_requests_total", "/classify", "200"): 1,
        ("dfbnet_requests_total", "/classify", "400"): 1,
        ("dfbnet_requests_total", "other", "404"): 1,
        ("dfbnet_answers_total", "1", "tiny-fp32"): 3,
        ("dfbnet_answers_total", "fused", "tiny-fp32"): 1,
        ("dfbnet_batch_size_count", "tiny-fp32", "1"): 2,
        ("dfbnet_batch_size_sum", "tiny-fp32", "1"): 4,
        ("dfbnet_stage_seconds_count", "tiny-fp32", "decode"): 3,
        ("dfbnet_stage_seconds_bucket", "30.0", "tiny-fp32", "decode"): 3,
        ("dfbnet_queue_images",): 0,
        ("dfbnet_compute_saved_ratio", "tiny-fp32"): found["dfbnet_time_saved_ratio", "tiny-fp32"],
    }
    assert {key: found[key] for key in expected} == expected


def test_the_manifest_counts_a_segments_multiply_adds(bundle):
    last = Bundle.open(bundle).manifest.segments[-1]
    # The last segment: a 3x3 to 16 maps of 6x6, another on those, the shortcut and the classifier.
    assert last.multiply_adds == 36 * 16 * (9 * 12 + 9 * 16 + 12) + 16 * 6


def test_a_fault_of_ours_is_a_json_500_that_names_its_log_line(
    bundle, png, monkeypatch, caplog, in_process
):
    model = Model.load(bundle)
    monkeypatch.setattr(Model, "predict", lambda *_, **__: 1 / 0)

    async def scenario(client):
        return [
            await client.post(url, files={"file": png}) for url in ("/classify", "/classify/batch")
        ]

    for response in in_process(model, scenario):
        assert response.status_code == 500
        assert response.headers["x-request-id"] in response.json()["error"]["message"]
    assert "ZeroDivisionError" in caplog.text
