"""The Open Inference Protocol over gRPC, through Triton's own client."""

import asyncio
import os
import queue
import signal
import socket
import threading
import time
from functools import partial

import grpc
import numpy as np
import pytest
from fastapi.testclient import TestClient
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2 import HealthCheckResponse as Health
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub
from raw_grpc import CHECK, INFER, STREAM, infer_request
from tritonclient import grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from dfbnet.engines import BackendError, DfbnetError
from dfbnet.engines.model import Model
from dfbnet.server.app import create_app
from dfbnet.server.grpc.health import HealthService
from dfbnet.server.grpc.server import GrpcServer
from dfbnet.server.listening import free_port, listeners
from dfbnet.server.settings import Address, Settings
from helpers import encode, eventually, is_refused, run, running_service
from support.raw_http import post

NAME = "tiny-fp32"
KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server(bundle, serving):
    port = free_port("127.0.0.1", 0)
    options = ("--grpc-port", port, "--max-body-mib", 1)
    options += ("--max-images", 5, "--upload-timeout", 1)
    with serving(bundle, *options, DFBNET_API_KEY="sesame") as client:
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
    typed_pixels = {"name": "pixels", "datatype": "UINT8", "shape": [1, 12, 12, 3]}
    with grpc.insecure_channel(server.grpc) as channel:
        for given in (
            files | {"contents": {"bytes_contents": [encode(pixels[0])]}},
            typed_pixels | {"contents": {"uint_contents": pixels[0].ravel().tolist()}},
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


def test_reflection_needs_the_key_and_describes_the_services(server):
    inference = "inference.GRPCInferenceService"
    requests = [
        ServerReflectionRequest(list_services=""),
        ServerReflectionRequest(file_containing_symbol=inference),
    ]
    with grpc.insecure_channel(server.grpc) as channel:
        reflect = ServerReflectionStub(channel).ServerReflectionInfo
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(reflect(iter(requests)))
        listed, described = reflect(iter(requests), metadata=tuple(KEY.items()))
    names = {item.name for item in listed.list_services_response.service}
    assert names >= {inference, "grpc.health.v1.Health"}
    assert b"ModelStreamInfer" in described.file_descriptor_response.file_descriptor_proto[0]


@pytest.mark.parametrize("host", ["127.0.0.1", "::"])
def test_the_owner_keeps_the_port_while_no_worker_listens(host):
    address = Address(port=0, grpc_port=free_port("127.0.0.1", 0), workers=2)
    second = listeners(address.model_copy(update={"host": host}))
    with listeners(address), pytest.raises(OSError, match="already in use"), second:
        pass


def test_a_port_that_was_taken_during_the_load_is_not_shared(bundle):
    async def scenario():
        async with running_service(Model.load(bundle), "alone") as service:
            with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
                address = Address(grpc_port=other.getsockname()[1])
                with pytest.raises(DfbnetError, match="already in use"):
                    async with GrpcServer(service, {}, address).serving():
                        pass

    asyncio.run(scenario())


@pytest.mark.slow
def test_a_second_server_cannot_join_the_port(server, bundle):
    options = ("--port", 0, "--grpc-port", server.grpc.partition(":")[2])
    assert "already in use" in run("dfbnet", "serve", bundle, *options, status=1).stderr


@pytest.mark.slow
def test_grpc_stops_accepting_while_an_http_upload_delays_the_shutdown(bundle, serving):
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


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_a_request_may_be_compressed(client, pixels, scores, algorithm):
    files = np.array([encode(pixels[0]) + bytes(10**5)], object)
    options = {"parameters": {"thresholds": "0,0,0"}, "compression_algorithm": algorithm}
    result = client.infer(NAME, tensor(files), headers=KEY, **options)
    np.testing.assert_allclose(result.as_numpy("scores")[0], scores[0, 0], atol=1e-4)


def test_an_answer_names_its_version_and_an_error_may_be_any_text(server, pixels):
    with grpc.insecure_channel(server.grpc) as channel:
        infer = partial(channel.unary_unary(INFER).with_call, metadata=tuple(KEY.items()))
        _, call = infer(infer_request(encode(pixels[0])))
        version = server.get("/model", headers=KEY).json()["version"]
        assert dict(call.trailing_metadata())["x-model-version"] == version
        with pytest.raises(grpc.RpcError) as refusal:
            infer(infer_request(b"", model_name="100%25 猫"))
        assert "no model '100%25 猫'" in refusal.value.details()


def test_the_standard_health_service_knows_the_server_and_each_model(server):
    with grpc.insecure_channel(server.grpc) as channel:
        health = HealthStub(channel)
        for name in ("", "inference.GRPCInferenceService", NAME):
            assert health.Check(HealthCheckRequest(service=name)).status == Health.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(HealthCheckRequest(service="other"))
        for name, status in ((NAME, Health.SERVING), ("other", Health.SERVICE_UNKNOWN)):
            assert next(health.Watch(HealthCheckRequest(service=name))).status == status


@pytest.mark.slow
def test_health_follows_a_device_error(bundle, known_costs, mode, monkeypatch):
    async def fail():
        raise BackendError("the GPU is gone")

    async def scenario():
        async with running_service(Model.load(bundle), mode) as service:
            address = Address(grpc_port=free_port("127.0.0.1", 0))
            async with (
                GrpcServer(service, HealthService(service, bool).methods(), address).serving(),
                grpc.aio.insecure_channel(f"127.0.0.1:{address.grpc_port}") as channel,
            ):
                health, request = HealthStub(channel), HealthCheckRequest()
                watch = health.Watch(request, timeout=60)
                assert (await watch.read()).status == Health.SERVING
                monkeypatch.setattr(service.local, "check_health", fail)
                assert (await health.Check(request)).status == Health.NOT_SERVING
                assert (await watch.read()).status == Health.NOT_SERVING

    asyncio.run(scenario())


def test_a_stream_is_answered_in_order_and_outlasts_a_bad_request(client, pixels, scores):
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result), headers=KEY)
    for number, image in enumerate(pixels):
        # Those that leave early would overtake the others.
        options = {"parameters": {"thresholds": ("1,1,0", "0,0,0")[number % 2]}}
        name = "other" if number == 5 else NAME
        client.async_stream_infer(name, tensor(image[None]), request_id=str(number), **options)
    for number in range(len(pixels)):
        reply = replies.get(timeout=60)
        if number == 5:
            assert "no model 'other'" in str(reply)
        else:
            assert reply.get_response().id == str(number)
            expected = scores[0 if number % 2 else 2, number]
            np.testing.assert_allclose(reply.as_numpy("scores")[0], expected, atol=1e-4)


def test_a_stream_needs_the_key_and_its_errors_name_their_requests(server):
    request = service_pb2.ModelInferRequest.FromString(infer_request(b"junk", id="7"))
    with grpc.insecure_channel(server.grpc) as channel:
        stream = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(stream(iter([request])))
        (reply,) = stream(iter([request]), metadata=tuple(KEY.items()))
    assert (reply.infer_response.id, "not an image" in reply.error_message) == ("7", True)


@pytest.mark.slow
def test_a_stop_finishes_an_upload_and_waits_for_no_idle_stream(bundle, serving, pixels):
    port, request = free_port("127.0.0.1", 0), infer_request(encode(pixels[0]))
    uploading, done = queue.Queue(), threading.Event()

    def then_idle():
        yield request
        done.wait()

    with (
        serving(bundle, "--grpc-port", port, "--upload-timeout", 600) as web,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):
        upload = channel.stream_unary(INFER).future(iter(uploading.get, None))
        stream = channel.stream_stream(STREAM)(then_idle())
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert (b"label" in next(stream), next(watch).status) == (True, Health.SERVING)
        os.kill(web.server.pid, signal.SIGTERM)
        assert [reply.status for reply in watch] == [Health.NOT_SERVING]
        with pytest.raises(grpc.RpcError, match="the server is stopping"):
            next(stream)
        for item in (request, None):
            uploading.put(item)
        assert b"label" in upload.result()
        done.set()
        eventually(lambda: "Stopped" in web.server.log.read_text())


@pytest.mark.parametrize(("host", "over_ipv6"), [("::", "OK"), ("0.0.0.0", "UNAUTHENTICATED")])
def test_the_address_of_all_ipv6_takes_ipv4_too_but_not_the_reverse(bundle, host, over_ipv6):
    def check(client_host):
        with grpc.insecure_channel(f"{client_host}:{address.grpc_port}") as channel:
            return channel.unary_unary(CHECK).future(b"").code().name

    address = Address(host=host, port=0, grpc_port=free_port(host, 0), workers=2)
    app = create_app([Model.load(bundle)], Settings(bundles=[bundle]), address=address)
    with listeners(address), TestClient(app):
        assert (check("127.0.0.1"), check("[::1]")) == ("OK", over_ipv6)
