"""The protocol over HTTP, with Triton's extensions that its clients use."""

import asyncio
import json
import zlib
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.validation import first_problem
from dfbnet.server.core.engine import Answers
from dfbnet.server.core.errors import BadRequestError, UnknownModelError
from dfbnet.server.core.inputs import check_image_count
from dfbnet.server.http.exchange import JSON_VALUE_BYTES, Exchange, answer_headers, engine_of
from dfbnet.server.http.json_body import parse_json
from dfbnet.server.http.openapi import inlined_schema
from dfbnet.server.kserve.messages import (
    InferRequest,
    Output,
    ProtocolFailure,
    read_images,
    write_tensor,
)
from dfbnet.server.kserve.signature import all_or_first_error, output_values, signature
from dfbnet.server.settings import MIB

_JSON_LENGTH = "Inference-Header-Content-Length"
_MAX_JSON_VALUES = 2**21
_OUTPUTS = [Output(name=name) for name in ("scores", "label", "exit", "fused")]
_INFER_BODY = {"content": {"application/json": {"schema": inlined_schema(InferRequest)}}}

router = APIRouter(
    prefix="/v2",
    tags=["Open Inference Protocol"],
    responses={status: {"model": ProtocolFailure} for status in ("4XX", "5XX")},
)


@router.get("")
async def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "classification", "model_configuration", "parameters"]
    return {"name": "dfbnet", "version": version("dfbnet"), "extensions": extensions}


@router.get("/health/live")
@router.get("/health/ready")
async def server_health(request: Request) -> dict[str, bool]:
    engine_of(request).registry.check_health()
    return {"live": True, "ready": True}


@router.get("/models/{name:path}/ready")
@router.get("/models/{name:path}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, name: str) -> dict[str, Any]:
    manifest = _manifest(request, name)
    engine_of(request).registry.check_health()
    return {"name": manifest.name, "ready": True}


@router.get("/models/{name:path}/config")
@router.get("/models/{name:path}/versions/{version}/config", include_in_schema=False)
async def model_config(request: Request, name: str) -> dict[str, Any]:
    def described(name: str, kind: str, shape: list[int]) -> dict[str, Any]:
        return {"name": name, "data_type": f"TYPE_{kind.replace('BYTES', 'STRING')}", "dims": shape}

    tensors = signature(_manifest(request, name))
    return {
        "name": name,
        "platform": "dfbnet",
        "backend": "dfbnet",
        # Which is Triton's way to say that `dims` includes the batch.
        "max_batch_size": 0,
        "input": [{**described(*row), "optional": True} for row in tensors["inputs"]],
        "output": [described(*row) for row in tensors["outputs"]],
    }


# A name may hold slashes, so this would match the routes above too, and must follow them.
@router.get("/models/{name:path}")
@router.get("/models/{name:path}/versions/{version}", include_in_schema=False)
async def model_metadata(request: Request, name: str) -> dict[str, Any]:
    tensors = {
        side: [{"name": name, "datatype": kind, "shape": shape} for name, kind, shape in rows]
        for side, rows in signature(_manifest(request, name)).items()
    }
    return {"name": name, "versions": ["1"], "platform": "dfbnet", **tensors}


@router.post("/models/{name:path}/infer", openapi_extra={"requestBody": _INFER_BODY})
@router.post("/models/{name:path}/versions/{version}/infer", include_in_schema=False)
async def infer(request: Request, name: str) -> Response:
    """One input: `image`, of encoded files, or `pixels`, already at the model's size."""
    with Exchange(request) as exchange:
        shape = _manifest(request, name).preprocessing.shape
        message, binary = await _read_message(exchange)
        (tensor,) = message.inputs
        # Before the work of unpacking them.
        check_image_count(tensor.shape[0], exchange.limits)
        if tensor.data:
            images = await asyncio.to_thread(read_images, tensor, binary, shape)
        else:
            images = read_images(tensor, binary, shape)
        answers = await exchange.classify(images, name, message.parameters.thresholds)
        if len(images) > 1:
            classes = len(answers.model.bundle.manifest.labels)
            exchange.hold_more(len(images) * classes * JSON_VALUE_BYTES)
            return await asyncio.to_thread(_reply, message, answers)
        return _reply(message, answers)


def _manifest(request: Request, name: str) -> Manifest:
    if request.path_params.get("version", "1") != "1":
        raise UnknownModelError("every model has only the version 1")
    return engine_of(request).registry.find(name).model.bundle.manifest


async def _read_message(exchange: Exchange) -> tuple[InferRequest, bytes]:
    request, limits = exchange.request, exchange.limits
    body = await exchange.body()
    if request.headers.get("content-encoding") in ("gzip", "deflate"):
        body = await _inflate(body, exchange)
    length = request.headers.get(_JSON_LENGTH, str(len(body)))
    if not (
        length.isascii() and length.isdigit() and len(length) < 16 and int(length) <= len(body)
    ):
        raise BadRequestError(f"{_JSON_LENGTH} must be the length of the JSON that begins the body")
    text, binary = body[: int(length)], body[int(length) :]
    del body
    exchange.hold_more(
        min(text.count(b",") + text.count(b"["), _MAX_JSON_VALUES) * JSON_VALUE_BYTES
    )
    try:
        advice = "send the tensor as binary data"
        return await parse_json(text, InferRequest, limits, _MAX_JSON_VALUES, advice), binary
    except ValidationError as error:
        raise BadRequestError(first_problem(error)) from error


async def _inflate(body: bytes, exchange: Exchange) -> bytes:
    """Step by step, each counted against the limits before the next is taken."""
    # These window bits take either header.
    inflater, parts = zlib.decompressobj(32 + zlib.MAX_WBITS), list[bytes]()
    try:
        for start in range(0, len(body), MIB):
            waiting = body[start : start + MIB]
            while not inflater.eof and (
                part := await asyncio.to_thread(inflater.decompress, waiting, MIB)
            ):
                parts.append(part)
                exchange.hold(sum(map(len, parts)))
                waiting = inflater.unconsumed_tail
    except zlib.error as error:
        raise BadRequestError(f"the body cannot be decompressed: {error}") from error
    return b"".join(parts)


def _reply(message: InferRequest, answers: Answers) -> Response:
    predictions, manifest = all_or_first_error(answers.results), answers.model.bundle.manifest
    heads, contents, has_binary = [], [], False
    for output in message.outputs or _OUTPUTS:
        binary = output.parameters.binary_data
        binary = message.parameters.binary_data_output if binary is None else binary
        head, content = write_tensor(
            output.name, output_values(output, predictions, manifest), binary
        )
        has_binary |= binary
        heads.append(head)
        contents.append(content)
    reply = {"model_name": manifest.name, "model_version": "1"}
    start = json.dumps(reply if message.id is None else {**reply, "id": message.id}).encode()
    text = b'%b,"outputs":[%b]}' % (start[:-1], b",".join(heads))
    headers, media_type = answer_headers(answers), "application/json"
    if has_binary:
        headers[_JSON_LENGTH], media_type = str(len(text)), "application/octet-stream"
    return Response(b"".join([text, *contents]), 200, headers, media_type)
