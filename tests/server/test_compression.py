"""A compressed request is taken only if it is one whole stream."""

import asyncio
import base64
import gzip
import json
import random
import struct
import zlib

import pytest
from raw_grpc import INFER, RawGrpc, infer_request

from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.http.compression import inflate
from dfbnet.server.listening import free_port
from dfbnet.server.settings import MIB
from helpers import encode, serving

COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress}


def damaged(whole):
    """Each with the words of its refusal."""
    return [
        (whole[:-1], "cut short"),
        (whole[: len(whole) // 2], "cut short"),
        (b"", "cut short"),
        (whole + whole, "in one piece"),
        (whole + b"\0", "in one piece"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "cannot be decompressed"),
    ]


@pytest.fixture(scope="module")
def server(bundle):
    port = free_port("127.0.0.1", 0)
    with serving(bundle, "--grpc-port", port) as client, RawGrpc(port) as client.grpc:
        yield client


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_over_http(server, pixels, encoding):
    def send(content):
        headers = {"Content-Encoding": encoding}
        return server.post("/v2/models/tiny-fp32/infer", content=content, headers=headers)

    image = base64.b64encode(encode(pixels[0])).decode()
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [image]}
    whole = COMPRESSORS[encoding](json.dumps({"inputs": [tensor]}).encode())
    assert send(whole).status_code == 200
    for content, words in damaged(whole):
        assert (reply := send(content)).status_code == 400
        assert words in reply.json()["error"]


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_over_grpc(server, pixels, encoding):
    def send(content):
        message, headers = struct.pack(">?I", True, len(content)), [("grpc-encoding", encoding)]
        return server.grpc.outcome(server.grpc.start(INFER, message + content, headers=headers))

    whole = COMPRESSORS[encoding](infer_request(encode(pixels[0])))
    assert send(whole).startswith("OK")
    for content, _ in damaged(whole):
        # To grpcio, zero bytes are an empty request, which names no model.
        assert send(content).startswith("INTERNAL Decompression" if content else "NOT_FOUND")


def test_a_stream_that_ends_exactly_with_a_step():
    def inflated(body):
        return asyncio.run(inflate(body, lambda _: None))

    noise = random.Random(0).randbytes(2 * MIB)
    tries = (zlib.compress(noise[:-spare], 0) for spare in range(100, 300))
    whole = next(body for body in tries if len(body) == 2 * MIB)
    assert inflated(whole) == zlib.decompress(whole)
    assert inflated(zlib.compress(bytes(2 * MIB))) == bytes(2 * MIB)
    for content, words in damaged(whole):
        with pytest.raises(BadRequestError, match=words):
            inflated(content)
