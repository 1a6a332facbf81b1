"""The Open Inference Protocol, through Triton's own client."""

import base64
import gzip

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException

from helpers import encode

NAME = "tiny-fp32"


@pytest.fixture(scope="module")
def server(bundle, serving):
    with serving(bundle) as client:
        yield client


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.server.port}") as client:
        yield client


def tensor(values, binary=True):
    name, datatype = ("image", "BYTES") if values.dtype == object else ("pixels", "UINT8")
    return [triton.InferInput(name, values.shape, datatype).set_data_from_numpy(values, binary)]


def files(pixels, wrap=bytes):
    return np.array([wrap(encode(image)) for image in pixels], object)


def test_health_metadata_and_config(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert (client.is_model_ready(NAME, "1"), client.is_model_ready(NAME, "2")) == (True, False)
    assert not client.is_model_ready("other")
    assert "classification" in client.get_server_metadata()["extensions"]
    inputs = client.get_model_metadata(NAME)["inputs"]
    assert inputs[1] == {"name": "pixels", "datatype": "UINT8", "shape": [-1, 12, 12, 3]}
    assert client.get_model_config(NAME)["output"][0]["dims"] == [-1, 6]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_every_kind_of_input_gives_the_scores(client, pixels, scores, compression):
    three = pixels[:3]
    for inputs in (
        tensor(files(three)),
        tensor(files(three)[:, None]),
        tensor(files(three, base64.b64encode), binary=False),
        tensor(np.array(three)),
        tensor(np.array(three), binary=False),
    ):
        result = client.infer(
            NAME,
            inputs,
            parameters={"thresholds": "1,0,0"},
            request_id="7",
            request_compression_algorithm=compression,
        )
        np.testing.assert_allclose(result.as_numpy("scores"), scores[1, :3], atol=1e-4)
        assert result.as_numpy("exit").tolist() == [2, 2, 2]
        assert result.as_numpy("label")[0].decode() == f"class {scores[1, 0].argmax()}"
        assert result.get_response()["id"] == "7"


@pytest.mark.parametrize("binary", [True, False])
def test_class_count(client, pixels, scores, binary):
    outputs = [triton.InferRequestedOutput("scores", binary, class_count=2)]
    outputs.append(triton.InferRequestedOutput("fused", not binary))
    result = client.infer(
        NAME, tensor(files(pixels[:3])), outputs=outputs, parameters={"thresholds": "1,1,1"}
    )
    fused, runner_up = scores[:, 2].mean(axis=0), result.as_numpy("scores")[2, 1]
    value, index, label = (runner_up.decode() if binary else runner_up).split(":")
    assert (int(index), label) == (fused.argsort()[-2], f"class {index}")
    assert float(value) == pytest.approx(fused[int(index)], abs=1e-4)
    assert result.as_numpy("fused").all()
    assert result.as_numpy("exit") is None


def test_errors_reach_the_client_as_its_own(client, pixels):
    for inputs, options, message in [
        (tensor(np.array([encode(pixels[0]), b"junk"], object)), {}, "image 1: not an image"),
        (tensor(np.zeros((1, 9, 9, 3), np.uint8)), {}, r"\[-1, 12, 12, 3\]"),
        (tensor(files(pixels[:1])), {"parameters": {"thresholds": "1"}}, "needs 3 numbers"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            client.infer(NAME, inputs, **options)


def test_broken_framing_is_a_4xx(server):
    head = b'{"inputs":[{"name":"image","datatype":"BYTES","shape":[%d],%s}]}'
    sized = b'"parameters":{"binary_data_size":6}'
    for text, binary, length, status in [
        (head % (1, sized), b"\xff\xff\xff\xffab", None, 400),
        (head % (2, sized), b"\x02\0\0\0ab", None, 400),
        (head % (1, sized), b"\x02\0\0\0", None, 400),
        (head % (1, sized), b"\x02\0\0\0ab", "-1", 400),
        (head % (10**12, sized), b"\x02\0\0\0ab", None, 413),
        (head % (1, b'"data":[[1],"a"]'), b"", None, 400),
    ]:
        headers = {"Inference-Header-Content-Length": length or str(len(text))}
        response = server.post(f"/v2/models/{NAME}/infer", content=text + binary, headers=headers)
        assert (response.status_code, type(response.json()["error"])) == (status, str)
    swollen = {"content": gzip.compress(bytes(2**26), 1), "headers": {"Content-Encoding": "gzip"}}
    assert server.post(f"/v2/models/{NAME}/infer", **swollen).status_code == 413
