"""The Open Inference Protocol over gRPC, through Triton's own client."""

import os
import signal
import socket
import threading
import time

import grpc
import numpy as np
import pytest
from tritonclient import grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from dfbnet.server.listening import free_port
from helpers import encode, eventually, is_refused, run
from raw_http import post

NAME = "tiny-fp32"
KEY = {"authorization": "Bearer sesame"}
INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture(scope="module")
def server(bundle, serving):
    port = free_port("127.0.0.1", 0)
    flags = ("--grpc-port", port, "--max-body-mib", 1)
    flags += ("--max-images", 5, "--upload-timeout", 1)
    with serving(bundle, *flags, DFBNET_API_KEY="sesame") as client:
        client.grpc = f"127.0.0.1:{port}"
        yield client


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc) as client:
        yield client


def tensor(values):
    name, datatype = ("image", "BYTES") if values.dtype == object else ("pixels", "UINT8")
    return [triton.InferInput(name, values.shape, datatype).set_data_from_numpy(values)]


def test_health_is_open_and_all_else_needs_the_key(client, pixels):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    for call in (client.get_server_metadata, lambda: client.infer(NAME, tensor(pixels[0][None]))):
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            call()
    assert client.is_model_ready(NAME, headers={"x-api-key": "sesame"})
    assert not client.is_model_ready("other", headers=KEY)


def test_metadata_config_and_index(client):
    assert list(client.get_model_metadata(NAME, headers=KEY).inputs[1].shape) == [-1, 12, 12, 3]
    assert list(client.get_model_config(NAME, headers=KEY).config.output[0].dims) == [-1, 6]
    assert [item.name for item in client.get_model_repository_index(KEY).models] == [NAME]


def test_files_and_pixels_give_the_scores_and_are_counted(client, server, pixels, scores):
    def counted():
        (statistics,) = client.get_inference_statistics(NAME, headers=KEY).model_stats
        return np.array([statistics.inference_count, statistics.inference_stats.success.count])

    before, options = counted(), {"parameters": {"thresholds": "1,0,0"}, "headers": KEY}
    for values in (np.array(list(map(encode, pixels[:3])), object), np.array(pixels[:3])):
        result = client.infer(NAME, tensor(values), request_id="7", **options)
        np.testing.assert_allclose(result.as_numpy("scores"), scores[1, :3], atol=1e-4)
        assert (result.as_numpy("exit").tolist(), result.get_response().id) == ([2] * 3, "7")
    best = [triton.InferRequestedOutput("scores", class_count=1)]
    result = client.infer(NAME, tensor(pixels[0][None]), outputs=best, **options)
    assert result.as_numpy("scores")[0, 0].endswith(b":class %d" % scores[1, 0].argmax())
    assert (counted() - before).tolist() == [7, 3]
    assert 'route="grpc",status="200"' in server.get("/metrics", headers=KEY).text


def test_values_may_come_in_the_protocols_typed_lists(server, pixels, scores):
    files = {"name": "image", "datatype": "BYTES", "shape": [1]}
    levels = {"name": "pixels", "datatype": "UINT8", "shape": [1, 12, 12, 3]}
    with grpc.insecure_channel(server.grpc) as channel:
        for given in (
            files | {"contents": {"bytes_contents": [encode(pixels[0])]}},
            levels | {"contents": {"uint_contents": pixels[0].ravel().tolist()}},
        ):
            request = service_pb2.ModelInferRequest(model_name=NAME, inputs=[given])
            request.parameters["thresholds"].string_param = "0,0,0"
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            reply = stub.ModelInfer(request, metadata=tuple(KEY.items()))
            got = np.frombuffer(reply.raw_output_contents[0], np.float32)
            np.testing.assert_allclose(got, scores[0, 0], atol=1e-4)


def test_each_fault_has_its_code(client, pixels):
    for name, values, expected in [
        ("other", pixels[0][None], "NOT_FOUND.*no model 'other'"),
        (NAME, np.array([b"junk"], object), "INVALID_ARGUMENT.*image 0: not an image"),
        (NAME, np.zeros((1, 9, 9, 3), np.uint8), r"INVALID_ARGUMENT.*\[-1, 12, 12, 3\]"),
        (NAME, np.array(pixels[:6]), "RESOURCE_EXHAUSTED.*at most 5 images"),
        (NAME, np.array([bytes(2**21)], object), "RESOURCE_EXHAUSTED"),
    ]:
        with pytest.raises(InferenceServerException, match=expected):
            client.infer(name, tensor(values), headers=KEY)


def test_a_message_that_is_junk_or_never_comes_is_refused(server):
    done, key = threading.Event(), tuple(KEY.items())
    with grpc.insecure_channel(server.grpc) as channel:
        for junk in (
            b"\xff\xff",
            service_pb2.ModelInferRequest(model_name=NAME).SerializeToString(),
        ):
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                channel.unary_unary(INFER)(junk, metadata=key)
        with pytest.raises(grpc.RpcError, match="did not arrive within 1 s"):
            channel.stream_unary(INFER)(iter(done.wait, True), metadata=key)
        done.set()


@pytest.mark.slow
def test_a_second_server_cannot_join_the_port(server, bundle):
    flags = ("--port", 0, "--grpc-port", server.grpc.partition(":")[2])
    assert "already in use" in run("dfbnet", "serve", bundle, *flags, status=1).stderr


@pytest.mark.slow
def test_it_stops_accepting_while_an_http_upload_still_holds_the_stop_up(bundle, serving):
    port = free_port("127.0.0.1", 0)
    with (
        serving(bundle, "--grpc-port", port) as web,
        socket.create_connection(("127.0.0.1", web.server.port)) as slow,
    ):
        slow.sendall(post("/classify", bytes(9))[:-1])
        while "dfbnet_queue_bytes 0.0" in web.get("/metrics").text:
            time.sleep(0.01)
        os.kill(web.server.pid, signal.SIGTERM)
        eventually(lambda: is_refused(web.server.port))
        with (
            triton.InferenceServerClient(f"127.0.0.1:{port}") as client,
            pytest.raises(InferenceServerException, match="UNAVAILABLE"),
        ):
            client.is_server_ready()
