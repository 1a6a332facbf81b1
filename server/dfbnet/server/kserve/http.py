"""The protocol over HTTP, with Triton's extensions that its clients use."""

import json
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from dfbnet.engines.triton.signature import Signature
from dfbnet.engines.validation import first_problem
from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.core.service import InferenceResult
from dfbnet.server.http.admitted_request import (
    JSON_VALUE_BYTES,
    AdmittedRequest,
    ResultResponse,
    service_of,
)
from dfbnet.server.http.compression import ENCODINGS, inflate
from dfbnet.server.http.json_body import parse_json
from dfbnet.server.http.openapi import inlined_schema
from dfbnet.server.kserve.inference import Inference, Outputs
from dfbnet.server.kserve.messages import InferRequest, ProtocolFailure, write_tensor
from dfbnet.server.kserve.repository import TritonRepository, server_metadata

_JSON_LENGTH = "Inference-Header-Content-Length"
_MAX_JSON_VALUES = 2**21
_INFER_BODY = {"content": {"application/json": {"schema": inlined_schema(InferRequest)}}}

router = APIRouter(
    prefix="/v2",
    tags=["Open Inference Protocol"],
    responses={status: {"model": ProtocolFailure} for status in ("4XX", "5XX")},
)


@router.get("")
async def describe_server() -> dict[str, Any]:
    return server_metadata()


@router.get("/health/live")
@router.get("/health/ready")
async def server_health(request: Request) -> dict[str, bool]:
    await service_of(request).host.check_health()
    return {"live": True, "ready": True}


@router.post("/repository/index")
async def repository_index(request: Request) -> list[dict[str, str]]:
    return _repository(request).index()


@router.get("/models/stats")
async def all_statistics(request: Request) -> dict[str, Any]:
    return await _repository(request).statistics()


@router.get("/models/{name:path}/stats")
@router.get("/models/{name:path}/versions/{version}/stats", include_in_schema=False)
async def model_statistics(request: Request, name: str) -> dict[str, Any]:
    return await _repository(request).statistics(_signature(request, name).name)


@router.get("/models/{name:path}/ready")
@router.get("/models/{name:path}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, name: str) -> dict[str, Any]:
    signature = _signature(request, name)
    await service_of(request).host.check_health()
    return {"name": signature.name, "ready": True}


@router.get("/models/{name:path}/config")
@router.get("/models/{name:path}/versions/{version}/config", include_in_schema=False)
async def model_config(request: Request, name: str) -> dict[str, Any]:
    return _signature(request, name).config()


# A name may hold slashes, so this would match the routes above too, and must come last.
@router.get("/models/{name:path}")
@router.get("/models/{name:path}/versions/{version}", include_in_schema=False)
async def model_metadata(request: Request, name: str) -> dict[str, Any]:
    return _signature(request, name).metadata()


@router.post("/models/{name:path}/infer", openapi_extra={"requestBody": _INFER_BODY})
@router.post("/models/{name:path}/versions/{version}/infer", include_in_schema=False)
async def infer(request: Request, name: str) -> Response:
    """One input: `image`, of encoded files, or `pixels`, already at the model's size."""
    with AdmittedRequest(request) as admitted:
        signature = _signature(request, name)
        message, binary = await _read_message(admitted, signature)
        inference = Inference(service_of(request), signature, message)
        return await inference.run(
            binary, admitted.reservation, _reply, admitted.disconnects, JSON_VALUE_BYTES
        )


def _repository(request: Request) -> TritonRepository:
    repository: TritonRepository = request.app.state.repository
    return repository


def _signature(request: Request, name: str) -> Signature:
    return _repository(request).find(name, request.path_params.get("version", ""))


async def _read_message(
    admitted: AdmittedRequest, signature: Signature
) -> tuple[InferRequest, bytes]:
    request, limits = admitted.request, admitted.limits
    body = await admitted.body()
    encoding = request.headers.get("content-encoding")
    if encoding in ENCODINGS:
        body = await inflate(body, admitted.hold)
    elif encoding in ("br", "zstd", "compress"):
        raise BadRequestError(f"a body may be compressed with gzip or deflate, but not {encoding}")
    if request.headers.get(_JSON_LENGTH) == "0":
        return _raw_request(signature, len(body)), body
    length = request.headers.get(_JSON_LENGTH, str(len(body)))
    if not (
        length.isascii() and length.isdigit() and len(length) < 16 and int(length) <= len(body)
    ):
        raise BadRequestError(f"{_JSON_LENGTH} must be the length of the JSON that begins the body")
    text, binary = body[: int(length)], body[int(length) :]
    del body
    admitted.reservation.hold_more(
        min(text.count(b",") + text.count(b"["), _MAX_JSON_VALUES) * JSON_VALUE_BYTES
    )
    try:
        advice = "send the tensor as binary data"
        return await parse_json(text, InferRequest, limits, _MAX_JSON_VALUES, advice), binary
    except ValidationError as error:
        raise BadRequestError(first_problem(error)) from error


def _raw_request(signature: Signature, size: int) -> InferRequest:
    """With no JSON, the body is the values of one image, and the outputs are binary too."""
    if len(signature.inputs) != 1:
        raise BadRequestError("only a model with one input takes a request with no JSON")
    (declared,) = signature.inputs
    tensor = declared._asdict() | {"shape": [max(side, 1) for side in declared.shape]}
    tensor["parameters"] = {"binary_data_size": size}
    return InferRequest.model_validate(
        {"inputs": [tensor], "parameters": {"binary_data_output": True}}
    )


def _reply(inference: Inference, outputs: Outputs, result: InferenceResult) -> Response:
    message, heads, contents, has_binary = inference.message, [], [], False
    for output, values in outputs:
        binary = output.parameters.binary_data
        binary = message.parameters.binary_data_output if binary is None else binary
        head, content = write_tensor(output.name, values, binary)
        has_binary |= binary
        heads.append(head)
        contents.append(content)
    reply = {"model_name": inference.model_name, "model_version": inference.model_version}
    request_id = {} if message.id is None else {"id": message.id}
    parameters = {"parameters": {"outside_bound": True}} if result.outside_bound else {}
    start = json.dumps({**reply, **request_id, **parameters}).encode()
    text = b'%b,"outputs":[%b]}' % (start[:-1], b",".join(heads))
    if not has_binary:
        return ResultResponse(text, result)
    response = ResultResponse(b"".join([text, *contents]), result, b"application/octet-stream")
    response.headers[_JSON_LENGTH] = str(len(text))
    return response
