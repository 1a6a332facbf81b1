"""The application, and its own routes."""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import FileResponse, PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client import generate_latest
from pydantic_core import to_json

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.server.core.engine import Answers, Engine, service_of
from dfbnet.server.http.errors import handle_errors
from dfbnet.server.http.middleware import Middleware
from dfbnet.server.http.openapi import FAILURES, describe_upload
from dfbnet.server.http.schemas import Answer, BatchAnswer, Health, ModelInfo
from dfbnet.server.http.uploads import read_upload
from dfbnet.server.kserve import routes as kserve
from dfbnet.server.monitoring.metrics import EngineMetrics
from dfbnet.server.settings import Settings

_PAGE = Path(__file__).with_name("page")
# In ranked classes. A larger reply is built off the event loop.
_LARGE_REPLY = 500

router = APIRouter()


def create_app(
    models: Sequence[Model], settings: Settings, reload_on_sighup: bool = False
) -> Middleware:
    """The application takes over the models, and closes them when it shuts down."""
    service = Engine(models, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with service.running(), asyncio.TaskGroup() as reloads:
            if not (reload_on_sighup and hasattr(signal, "SIGHUP")):
                yield
                return
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGHUP, lambda: reloads.create_task(service.reload()))
            yield
            loop.add_signal_handler(signal.SIGHUP, lambda: None)

    app = FastAPI(
        title="dfbnet",
        summary="Answers each image from the earliest exit that is sure of it.",
        version=version("dfbnet"),
        lifespan=lifespan,
    )
    app.state.service = service
    app.include_router(router)
    app.include_router(kserve.router)
    app.mount("/page", StaticFiles(directory=_PAGE))
    handle_errors(app)
    return Middleware(app, service, classify)


@router.post(
    "/classify",
    response_model=Answer,
    responses=FAILURES,
    openapi_extra=describe_upload(batch=False),
)
async def classify(request: Request) -> Response:
    """Classify one image: the raw body, the multipart field `file`, or base64 in JSON."""
    service = service_of(request)
    upload = await read_upload(request, service.settings, batch=False)
    outcome = await service.classify(request, upload)
    (result,) = outcome.results
    if isinstance(result, DfbnetError):
        raise result.bare()
    return _reply(to_json(result.to_dict(upload.top_k)), outcome)


@router.post(
    "/classify/batch",
    response_model=BatchAnswer,
    responses=FAILURES,
    openapi_extra=describe_upload(batch=True),
)
async def classify_batch(request: Request) -> Response:
    """Classify several images. An error object takes the place of a bad one."""
    service = service_of(request)
    upload = await read_upload(request, service.settings, batch=True)
    outcome = await service.classify(request, upload)

    def render() -> bytes:
        # Image by image, which lets the event loop run in between.
        results = (
            {"error": item.to_dict()}
            if isinstance(item, DfbnetError)
            else item.to_dict(upload.top_k)
            for item in outcome.results
        )
        return b'{"results":[%b]}' % b",".join(map(to_json, results))

    large = len(upload.images) * upload.top_k > _LARGE_REPLY
    return _reply(await asyncio.to_thread(render) if large else render(), outcome)


@router.get("/model", responses={status: FAILURES[status] for status in (401, 404, 422)})
async def describe_model(request: Request, model: str | None = None) -> ModelInfo:
    """What is being served, and with which default thresholds."""
    fleet = service_of(request).fleet
    served = fleet.worker(model).model
    manifest = served.bundle.manifest
    auditor = fleet.auditors.get(manifest.name)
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
        models=list(fleet.workers),
    )


@router.get("/health/live", responses={503: FAILURES[503]})
@router.get("/health/ready", responses={503: FAILURES[503]})
async def health(request: Request) -> Health:
    """The port opens once the probes have passed. After a device error, this fails for good."""
    service_of(request).fleet.check_health()
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> PlainTextResponse:
    """For Prometheus."""
    return PlainTextResponse(
        generate_latest(EngineMetrics(service_of(request))), media_type="text/plain; version=0.0.4"
    )


@router.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(_PAGE / "index.html")


def _reply(content: bytes, outcome: Answers) -> Response:
    return Response(content, 200, outcome.headers, "application/json", outcome.after_reply)
