import asyncio
import base64
import gc
import re
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from dfbnet.engines.model import Model
from dfbnet.server.http.schemas import Answer
from helpers import CAT, encode, forcing, reference_answer, run, run_in_process

MAX_BATCH_IMAGES, MAX_BODY_BYTES = 256, 32 * 2**20
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def server(bundle_in, serving):
    with serving(bundle_in["fp32"], bundle_in["fp16"]) as client:
        yield client


@pytest.fixture(scope="module")
def png(pixels):
    return encode(pixels[0])


def as_text(image):
    return base64.b64encode(image).decode()


def assert_answers(answer, scores, thresholds):
    exit_number, fused, expected = reference_answer(scores, thresholds)
    Answer.model_validate(answer, strict=True)
    assert (answer["exit"], answer["fused"]) == (exit_number, fused)
    assert (answer["label"], answer["thresholds"]) == (f"class {expected.argmax()}", [*thresholds])
    assert answer["confidence"] == pytest.approx(expected.max(), abs=1e-3)


def test_three_forms_give_one_answer(server, png, scores):
    wrapped = "data:image/png;base64," + base64.encodebytes(png).decode()
    as_curl_sends_it = {"content-type": "application/x-www-form-urlencoded"}
    first, *others = (
        server.post("/classify", content=png),
        server.post("/classify", content=png, headers=as_curl_sends_it),
        server.post("/classify", files={"file": png}, data={"thresholds": "", "top_k": ""}),
        server.post("/classify", json={"image": as_text(png), "thresholds": None}),
        server.post("/classify", json={"image": wrapped}),
    )
    assert_answers(first.json(), scores[:, 0], (0.5, 0.5, 0.5))
    assert [other.json() for other in others] == [first.json()] * 4
    assert "inference;dur=" in first.headers["server-timing"]


def test_the_body_wins_over_the_query(server, png, scores):
    url = "/classify?thresholds=0,0,0&top_k=2"
    for expected, response in (
        ((0, 0, 0), server.post(url, content=png)),
        ((1, 0, 0), server.post(url, files={"file": png}, data={"thresholds": "1,0,0"})),
        ((1, 0.5, 1), server.post(url, json={"image": as_text(png), "thresholds": [1, None, 1]})),
    ):
        assert_answers(response.json(), scores[:, 0], expected)
        assert len(response.json()["top"]) == 2


def test_top_lists_classes_in_order(server, png, scores):
    top = server.post("/classify?thresholds=0,0,0&top_k=100", content=png).json()["top"]
    assert [entry["class_id"] for entry in top] == (-scores[0, 0]).argsort().tolist()


def test_a_bad_image_in_a_batch_takes_only_its_own_place(server, pixels, scores):
    files = [encode(pixels[0]), b"junk", encode(pixels[2])]
    for response in (
        server.post("/classify/batch", files=[("file", file) for file in files]),
        server.post(
            "/classify/batch", json={"images": [as_text(files[0]), "!", as_text(files[2])]}
        ),
    ):
        first, bad, last = response.json()["results"]
        assert (response.status_code, bad["error"]["code"]) == (200, "bad_image")
        assert_answers(first, scores[:, 0], (0.5, 0.5, 0.5))
        assert_answers(last, scores[:, 2], (0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    ("url", "request_parts", "status", "cause"),
    [
        ("/classify", {}, 400, "empty"),
        ("/classify", {"content": b"text"}, 400, "not an image"),
        ("/classify", {"content": CAT.read_bytes()[:900]}, 400, "cut short"),
        ("/classify?thresholds=0.5", {"content": b"x"}, 400, "needs 3 numbers"),
        ("/classify?thresholds=2,0,0", {"content": b"x"}, 400, "from 0 to 1"),
        ("/classify?threshold=0,0,0", {"content": b"x"}, 400, "'threshold' is not a field"),
        ("/classify?top_k=0", {"content": b"x"}, 400, "top_k"),
        ("/classify?model=other", {"content": b"x"}, 404, "has tiny-fp32, tiny-fp16"),
        ("/classify", {"content": b"{", "headers": JSON}, 400, "Invalid JSON"),
        ("/classify", {"content": b"[" * 100_000, "headers": JSON}, 400, "Invalid JSON"),
        ("/classify", {"json": {}}, 400, "image: Field required"),
        ("/classify", {"json": {"image": str(CAT)}}, 400, "base64"),
        ("/classify", {"json": {"image": "", "thresholds": 0.5}}, 400, "one number per exit"),
        ("/classify", {"files": {"picture": b"x"}}, 400, "field `file`"),
        ("/classify", {"files": [("file", b"x")] * 2}, 400, "/classify/batch"),
        ("/classify", {"headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        (
            "/classify",
            {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            *(400, "malformed"),
        ),
        ("/classify/batch", {"content": b"x"}, 400, "repeated multipart"),
        ("/classify/batch", {"json": {"images": [""] * (MAX_BATCH_IMAGES + 1)}}, 413, "at most"),
        ("/classify/batch", {"files": [("file", b"x")] * (MAX_BATCH_IMAGES + 1)}, 413, "at most"),
        ("/nowhere", {}, 404, "/docs"),
    ],
)
def test_a_bad_request_names_its_cause(server, url, request_parts, status, cause):
    response = server.post(url, **request_parts)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"code", "message"}
    assert cause in response.json()["error"]["message"]


def test_a_body_past_the_limit_is_refused_with_or_without_a_length(server):
    body = bytes(MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert server.post("/classify", content=content).status_code == 413


def test_concurrent_requests_each_get_their_own_answer(server, pixels, scores):
    def ask(index):
        query = {"thresholds": ",".join(map(str, forcing(index % 4)))}
        body = encode(pixels[index]) if index % 7 else b"junk"
        return server.post("/classify", params=query, content=body)

    with ThreadPoolExecutor(16) as clients:
        for index, response in enumerate(clients.map(ask, range(len(pixels)))):
            if index % 7:
                assert_answers(response.json(), scores[:, index], forcing(index % 4))
            else:
                assert response.status_code == 400


def test_model_health_and_docs(server, png):
    described = server.get("/model").json()
    assert (described["name"], described["exits"], described["certificate"]) == (
        "tiny-fp32",
        3,
        None,
    )
    assert server.get("/model?model=tiny-fp16").json()["precision"] == "fp16"
    assert server.post("/classify?model=tiny-fp16", content=png).json()["model"] == "tiny-fp16"
    assert {server.get(url).status_code for url in ("/health/live", "/health/ready", "/docs")} == {
        200
    }
    body = server.get("/openapi.json").json()["paths"]["/classify"]["post"]["requestBody"]
    assert len(body["content"]) == 3


@pytest.mark.slow
def test_options_have_twins_in_the_environment(bundle, png, scores, serving):
    with serving(DFBNET_BUNDLES=str(bundle), DFBNET_THRESHOLDS="1,1,1") as server:
        assert_answers(server.post("/classify", content=png).json(), scores[:, 0], (1, 1, 1))


def test_an_error_quotes_the_defaults_that_are_served(bundle, png, known_costs):
    async def scenario(client):
        return (await client.post("/classify?thresholds=1", content=png)).text

    model = Model.load(bundle, thresholds="0.1,0.2,0")
    assert "the defaults are 0.1,0.2,0" in run_in_process("alone", model, scenario)


@pytest.mark.slow
def test_main_only_answers_from_the_full_model_whatever_is_asked(bundle, png, scores, serving):
    with serving(bundle, "--main-only") as server:
        answer = server.post("/classify?thresholds=0,0,0", content=png).json()
    assert_answers(answer, scores[:, 0], (1, 1, 0))


@pytest.mark.slow
def test_two_bundles_of_one_name_are_refused(bundle):
    assert "two bundles are named" in run("dfbnet", "serve", bundle, bundle, status=1).stderr


def test_requests_that_arrive_during_a_launch_share_the_next(
    gpu, bundle, png, known_costs, monkeypatch, in_process
):
    model = Model.load(bundle)
    run_segment, submit = model.chain.workspace.launch, model.chain.submit
    busy, release, submitted = threading.Event(), threading.Event(), []

    def slow_run(*arguments):
        busy.set()
        assert release.wait(60)
        return run_segment(*arguments)

    monkeypatch.setattr(model.chain.workspace, "launch", slow_run)
    monkeypatch.setattr(model.chain, "submit", lambda rows: submitted.append(submit(rows)))

    async def scenario(client):
        gpu.forget()

        def ask(thresholds):
            return asyncio.create_task(
                client.post(f"/classify?thresholds={thresholds}", content=png)
            )

        requests = [ask("0,0,0")]
        await asyncio.to_thread(busy.wait)
        requests += map(ask, ("0,0,0", "1,0,0", "0,0,0", "0,0,0"))
        while len(submitted) < 5:
            # The event loop is free while the device is busy.
            assert (await client.get("/health/live")).status_code == 200
            await asyncio.sleep(0.01)
        release.set()
        return [response.json()["exit"] for response in await asyncio.gather(*requests)]

    assert in_process(model, scenario) == [1, 1, 2, 1, 1]
    assert [len(launch.rows) for launch in gpu.launches] == [1, 4, 1]


def test_a_device_error_fails_the_health_routes(gpu, bundle, png, known_costs, caplog, in_process):
    model = Model.load(bundle)
    gpu.has_failed = True

    async def scenario(client):
        failed = await client.post("/classify", content=png)
        return [failed, await client.get("/health/live"), await client.get("/health/ready")]

    assert [response.status_code for response in in_process(model, scenario)] == [503] * 3
    (logged,) = (record.message for record in caplog.records if record.levelname == "ERROR")
    assert logged.startswith("The back end failed")


def test_a_client_that_offers_http2_is_answered_in_http1(server, png):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    with httpx.Client(base_url=server.base_url, headers=offer, trust_env=False) as client:
        answers = [client.post("/classify", content=png).json() for _ in range(2)]
    assert answers == [server.post("/classify", content=png).json()] * 2


def test_pipelined_requests_are_answered_whole_and_in_order(server, png):
    def post(body, headers=b""):
        head = b"POST /classify HTTP/1.1\r\nHost: x\r\n%bContent-Length: %d\r\n\r\n"
        return head % (headers, len(body)) + body

    bodiless = b"HEAD /page/page.css HTTP/1.1\r\nHost: x\r\n\r\n"
    with socket.create_connection((server.base_url.host, server.base_url.port), 10) as link:
        link.sendall(post(png) + bodiless + post(b"junk") + post(png, b"Connection: close\r\n"))
        replies = link.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", b"200", b"400", b"200"]
    answer = server.post("/classify", content=png).content
    assert replies.count(answer) == 2
    assert replies.endswith(answer)


def test_a_form_that_is_cut_short_does_not_lose_its_last_image(server, png):
    whole = server.build_request("POST", "/classify/batch", files=[("file", png)] * 2)
    headers = {"content-type": whole.headers["content-type"]}
    response = server.post("/classify/batch", content=whole.read()[:-80], headers=headers)
    assert (response.status_code, "closing boundary" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/classify", b"%b", {}),
        ("/classify", b'{"image": "%b!"}', JSON),
        ("/classify", b'{"imag": "%b"}', JSON),
        ("/classify/batch", b'{"images": ["%b"', JSON),
        ("/v2/models/tiny-fp32/infer", b'{"inputs": "%b"}', JSON),
        ("/v2/models/tiny-fp32/infer", b"%b", {"content-encoding": "gzip"}),
    ],
)
def test_a_refused_body_is_freed_without_a_collection(bundle_in, path, body, headers, in_process):
    size, repeats = 2**20, 10

    async def content():
        # A new one each time, which the client does not keep.
        yield body % (b"A" * size)

    async def scenario(client):
        before, _ = tracemalloc.get_traced_memory()
        for _ in range(repeats):
            response = await client.post(path, content=content(), headers=headers)
            assert response.status_code == 400
        return tracemalloc.get_traced_memory()[0] - before

    model = Model.load(bundle_in["fp32"], device="cpu")
    gc.disable()
    tracemalloc.start()
    try:
        assert in_process(model, scenario) < size * repeats / 2
    finally:
        tracemalloc.stop()
        gc.enable()
