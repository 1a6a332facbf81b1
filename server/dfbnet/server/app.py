"""The routes."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import generate_latest
from starlette.background import BackgroundTask

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.server.errors import handle_errors
from dfbnet.server.metrics import ServiceMetrics
from dfbnet.server.openapi import FAILURES, describe_upload
from dfbnet.server.schemas import Answer, BatchAnswer, Health, ModelInfo
from dfbnet.server.service import Outcome, Service
from dfbnet.server.uploads import read_upload

router = APIRouter()


def create_app(models: Sequence[Model], audit_rate: float = 0) -> FastAPI:
    """The application takes over the models, and closes them when it shuts down."""
    service = Service(models, audit_rate)
    app = FastAPI(
        title="dfbnet",
        summary="Answers each image from the earliest exit that is sure of it.",
        version=version("dfbnet"),
        lifespan=lambda _: service.running(),
    )
    app.state.service = service
    app.include_router(router)
    handle_errors(app)
    return app


@router.post(
    "/classify",
    response_model=Answer,
    responses=FAILURES,
    openapi_extra=describe_upload(batch=False),
)
async def classify(request: Request) -> JSONResponse:
    """Classify one image: the raw body, the multipart field `file`, or base64 in JSON."""
    upload = await read_upload(request, batch=False)
    outcome = await _service(request).classify(upload)
    (result,) = outcome.results
    if isinstance(result, DfbnetError):
        raise result.bare()
    return _reply(request, result.to_dict(upload.options.top_k), outcome)


@router.post(
    "/classify/batch",
    response_model=BatchAnswer,
    responses=FAILURES,
    openapi_extra=describe_upload(batch=True),
)
async def classify_batch(request: Request) -> JSONResponse:
    """Classify several images. An error object takes the place of a bad one."""
    upload = await read_upload(request, batch=True)
    outcome = await _service(request).classify(upload)
    results = [
        {"error": result.to_dict()}
        if isinstance(result, DfbnetError)
        else result.to_dict(upload.options.top_k)
        for result in outcome.results
    ]
    return _reply(request, {"results": results}, outcome)


@router.get("/model", responses={404: FAILURES[404], 422: FAILURES[400]})
async def describe_model(request: Request, model: str | None = None) -> ModelInfo:
    """What is being served, and with which default thresholds."""
    served = _service(request).worker(model).model
    manifest = served.bundle.manifest
    auditor = _service(request).auditors.get(manifest.name)
    return ModelInfo(
        name=manifest.name,
        labels=list(manifest.labels),
        exits=manifest.exits,
        thresholds=list(served.thresholds),
        certificate=served.certificate,
        audit=auditor.info() if auditor else None,
        backend=served.backend,
        device=served.device,
        precision=manifest.precision,
        main_only=served.main_only,
        max_batch=manifest.max_batch,
        image_size=manifest.preprocessing.size,
    )


@router.get("/health/live", responses={503: FAILURES[503]})
@router.get("/health/ready", responses={503: FAILURES[503]})
async def health(request: Request) -> Health:
    """The port opens once the probes have passed. After a device error, this fails for good."""
    _service(request).check_health()
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> PlainTextResponse:
    """For Prometheus."""
    return PlainTextResponse(
        generate_latest(ServiceMetrics(_service(request))), media_type="text/plain; version=0.0.4"
    )


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _reply(request: Request, body: dict[str, Any], outcome: Outcome) -> JSONResponse:
    timing = ", ".join(f"{name};dur={time * 1000:.3f}" for name, time in outcome.seconds.items())
    afterwards = BackgroundTask(_service(request).after_reply, outcome)
    return JSONResponse(body, headers={"Server-Timing": timing}, background=afterwards)
