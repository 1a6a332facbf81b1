"""What ordinary clients and platforms send."""

import base64
import shutil

import pytest

from dfbnet.server.settings import Address
from helpers import edit_manifest, encode, run

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory, serving):
    folder = shutil.copytree(bundle, tmp_path_factory.mktemp("named") / "bundle")
    edit_manifest(folder, name="org/model")
    options = ("--path-prefix", "vision/", "--cors-origins", f"https://other.example, {ORIGIN}")
    with serving(folder, *options, DFBNET_API_KEY="sesame\n") as client:
        client.headers["X-API-Key"] = "sesame"
        yield client


@pytest.fixture(scope="module")
def png(pixels):
    # Of a length that needs padding.
    return (file := encode(pixels[0])) + bytes((1 - len(file)) % 3)


@pytest.fixture(scope="module")
def answer(server, png):
    return server.post("/classify", content=png).json()


def test_base64_may_be_url_safe_and_unpadded(server, png, answer):
    text = base64.urlsafe_b64encode(png).decode()
    assert {"-", "_", "="} <= set(text)
    assert server.post("/classify", json={"image": text.rstrip("=")}).json() == answer


@pytest.mark.parametrize("field", ["file", "image", "data", "files"])
@pytest.mark.parametrize("filename", ["cat.png", None])
def test_a_file_part_by_any_usual_name(server, png, answer, field, filename):
    assert server.post("/classify", files={field: (filename, png)}).json() == answer


def test_a_mistake_in_the_body_is_named(server):
    for parts, cause in [
        ({"content": b'{"image": "AAAA"}'}, "Content-Type: application/json"),
        ({"files": {"file": (None, b"cat.png")}}, "file=@cat.png"),
    ]:
        assert cause in server.post("/classify", **parts).json()["error"]["message"]


@pytest.mark.parametrize("path", ["/", "/model", "/health/ready", "/v2/models/org/model/ready"])
def test_head_is_get_without_the_body(server, path):
    for prefix in ("", "/vision"):
        head, get = server.head(prefix + path), server.get(prefix + path)
        assert (head.status_code, head.content) == (200, b"")
        assert int(head.headers["content-length"]) == len(get.content)


def test_the_prefix_opens_no_way_round_the_key(server):
    for path in ("/vision/model", "/vision/vision/model", "/visionmodel", "/vision/page"):
        assert server.get(path, headers={"X-API-Key": ""}).status_code == 401


@pytest.mark.parametrize("path", ["org/model", "org%2Fmodel/versions/1"])
def test_a_request_as_kserves_client_writes_it(server, png, answer, path):
    image = {"name": "image", "shape": [1], "datatype": "BYTES", "parameters": None}
    message = {"id": "1", "model_name": "org/model", "outputs": None}
    message["parameters"] = {"trace": 7, "thresholds": None, "binary_data_output": None}
    message["inputs"] = [image | {"data": [base64.b64encode(png).decode()]}]
    reply = server.post(f"/vision/v2/models/{path}/infer", json=message).json()
    assert reply["outputs"][1]["data"] == [answer["label"]]
    assert server.get(f"/v2/models/{path}").json()["name"] == "org/model"
    assert server.get(f"/v2/models/{path}/config").json()["max_batch_size"] == 0


def test_only_the_listed_origins_may_call_from_a_browser(server, png):
    asks = {"Access-Control-Request-Method": "POST", "X-API-Key": ""}
    asks["Access-Control-Request-Headers"] = "authorization"
    for origin, status in ((ORIGIN, 200), ("https://evil.example", 400)):
        assert server.options("/classify", headers=asks | {"Origin": origin}).status_code == status
    reply = server.post("/classify", content=png, headers={"Origin": ORIGIN})
    assert reply.headers["access-control-allow-origin"] == ORIGIN


@pytest.mark.slow
def test_the_environment_as_kubernetes_sets_it(bundle, monkeypatch):
    monkeypatch.setenv("DFBNET_PORT", "tcp://10.0.0.7:8000")
    monkeypatch.setenv("DFBNET_GRPC_PORT", "tcp://10.0.0.8:8001")
    assert "is not a bundle" in run("dfbnet", "serve", "absent", status=1).stderr
    monkeypatch.setenv("DFBNET_API_KEY", "")
    assert "DFBNET_API_KEY is empty" in run("dfbnet", "serve", bundle, status=1).stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.example"])
def test_an_address_that_others_may_reach_is_not_loopback(host):
    assert not Address(host=host).is_loopback


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_addresses(host):
    assert Address(host=host).is_loopback


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["DFBNET_API_KEY", "DFBNET_ALLOW_UNAUTHENTICATED"])
def test_an_address_beyond_loopback_needs_a_key_or_consent(monkeypatch, remedy):
    """The bundle is absent, so nothing ever listens."""
    monkeypatch.setenv("DFBNET_HOST", "0.0.0.0")
    assert remedy in run("dfbnet", "serve", "absent", status=1).stderr
    monkeypatch.setenv(remedy, "1")
    assert "is not a bundle" in run("dfbnet", "serve", "absent", status=1).stderr
