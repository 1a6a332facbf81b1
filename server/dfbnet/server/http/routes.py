"""dfbnet's own routes."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse, Response
from pydantic_core import to_json

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.prediction import Prediction
from dfbnet.server.core.history import History
from dfbnet.server.core.model_info import ModelInfo
from dfbnet.server.core.service import InferenceResult
from dfbnet.server.http.admitted_request import (
    JSON_VALUE_BYTES,
    AdmittedRequest,
    ResultResponse,
    service_of,
)
from dfbnet.server.http.openapi import FAILURES, describe_upload
from dfbnet.server.http.schemas import Answer, BatchAnswer, Health
from dfbnet.server.http.uploads import read_upload

# In ranked classes. A larger reply is built off the event loop.
_LARGE_REPLY = 500

router = APIRouter()


@router.post(
    "/classify",
    response_model=Answer,
    responses=FAILURES,
    openapi_extra=describe_upload(batch=False),
)
async def classify(request: Request) -> Response:
    """Classify one image: the raw body, the multipart field `file`, or base64 in JSON."""
    with AdmittedRequest(request) as admitted:
        images, options = await read_upload(admitted, batch=False)
        result = await admitted.classify(images, options.model, options.thresholds, options.trial)
    (answer,) = result.answers
    if isinstance(answer, DfbnetError):
        raise answer.bare()
    return ResultResponse(to_json(answer.to_dict(options.top_k)), result)


@router.post(
    "/classify/batch",
    response_model=BatchAnswer,
    responses=FAILURES,
    openapi_extra=describe_upload(batch=True),
)
async def classify_batch(request: Request) -> Response:
    """Classify several images. A bad image gets an error object in its place."""
    with AdmittedRequest(request) as admitted:
        images, options = await read_upload(admitted, batch=True)
        result = await admitted.classify(images, options.model, options.thresholds, options.trial)
        ranked = len(images) * min(options.top_k, len(result.manifest.labels))
        if result.manifest.task.has_tags:
            ranked += sum(
                len(item.tag_ids) for item in result.answers if isinstance(item, Prediction)
            )
        ranked += len(images) * sum(item.size for item in result.manifest.task.outputs)
        if ranked > _LARGE_REPLY:
            admitted.reservation.hold_more(ranked * JSON_VALUE_BYTES)
            return await asyncio.to_thread(_batch_reply, result, options.top_k)
        return _batch_reply(result, options.top_k)


DIRECT_POSTS = {"/classify": classify, "/classify/batch": classify_batch}


@router.get("/model", responses={status: FAILURES[status] for status in (401, 404, 422)})
async def describe_model(request: Request, model: str | None = None) -> ModelInfo:
    """What is being served, and with which default thresholds."""
    host = service_of(request).host
    return await host.describe(host.models.find(model).manifest.name)


@router.get("/history", responses={status: FAILURES[status] for status in (401, 404, 422)})
async def history(request: Request, model: str | None = None) -> History:
    """Up to a day of savings, changed answers, exits and versions. Older periods are longer."""
    host = service_of(request).host
    return await host.history(host.models.find(model).manifest.name)


@router.get("/health/live", responses={503: FAILURES[503]})
@router.get("/health/ready", responses={503: FAILURES[503]})
async def health(request: Request) -> Health:
    """The port opens after the start-up check. After a device error, this fails for good."""
    await service_of(request).host.check_health()
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> PlainTextResponse:
    """For Prometheus."""
    text = await service_of(request).host.metrics()
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


def _batch_reply(result: InferenceResult, top_k: int) -> Response:
    # Image by image, which lets the event loop run in between.
    results = (
        {"error": item.to_dict()} if isinstance(item, DfbnetError) else item.to_dict(top_k)
        for item in result.answers
    )
    return ResultResponse(b'{"results":[%b]}' % b",".join(map(to_json, results)), result)
