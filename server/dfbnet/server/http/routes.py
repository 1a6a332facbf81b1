"""dfbnet's own routes."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse, Response
from pydantic_core import to_json

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.description import ModelInfo, describe
from dfbnet.server.core.engine import Answers
from dfbnet.server.core.host import ModelHost
from dfbnet.server.http.exchange import JSON_VALUE_BYTES, Exchange, answer_headers, engine_of
from dfbnet.server.http.openapi import FAILURES, describe_upload
from dfbnet.server.http.schemas import Answer, BatchAnswer, Health
from dfbnet.server.http.uploads import read_upload
from dfbnet.server.monitoring.metrics import render_metrics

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
    with Exchange(request) as exchange:
        images, options = await read_upload(exchange, batch=False)
        answers = await exchange.classify(images, options.model, options.thresholds)
    (result,) = answers.results
    if isinstance(result, DfbnetError):
        raise result.bare()
    return _reply(to_json(result.to_dict(options.top_k)), answers)


@router.post(
    "/classify/batch",
    response_model=BatchAnswer,
    responses=FAILURES,
    openapi_extra=describe_upload(batch=True),
)
async def classify_batch(request: Request) -> Response:
    """Classify several images. An error object takes the place of a bad one."""
    with Exchange(request) as exchange:
        images, options = await read_upload(exchange, batch=True)
        answers = await exchange.classify(images, options.model, options.thresholds)
        ranked = len(images) * min(options.top_k, len(answers.manifest.labels))
        if ranked > _LARGE_REPLY:
            exchange.hold_more(ranked * JSON_VALUE_BYTES)
            return await asyncio.to_thread(_batch_reply, answers, options.top_k)
        return _batch_reply(answers, options.top_k)


DIRECT_POSTS = {"/classify": classify, "/classify/batch": classify_batch}


@router.get("/model", responses={status: FAILURES[status] for status in (401, 404, 422)})
async def describe_model(request: Request, model: str | None = None) -> ModelInfo:
    """What is being served, and with which default thresholds."""
    return await engine_of(request).ask_host(describe, model)


@router.get("/health/live", responses={503: FAILURES[503]})
@router.get("/health/ready", responses={503: FAILURES[503]})
async def health(request: Request) -> Health:
    """The port opens once the probes have passed. After a device error, this fails for good."""
    await engine_of(request).ask_host(ModelHost.check_health)
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> PlainTextResponse:
    """For Prometheus."""
    text = await engine_of(request).ask_host(render_metrics)
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


def _batch_reply(answers: Answers, top_k: int) -> Response:
    # Image by image, which lets the event loop run in between.
    results = (
        {"error": item.to_dict()} if isinstance(item, DfbnetError) else item.to_dict(top_k)
        for item in answers.results
    )
    return _reply(b'{"results":[%b]}' % b",".join(map(to_json, results)), answers)


def _reply(content: bytes, answers: Answers) -> Response:
    return Response(content, 200, answer_headers(answers), "application/json")
