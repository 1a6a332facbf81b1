"""Puts the application together: one engine, behind both sets of routes."""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

import dfbnet.server.kserve.http as kserve
from dfbnet.engines.model import Model
from dfbnet.server.core.engine import Engine
from dfbnet.server.http import routes
from dfbnet.server.http.errors import handle_errors
from dfbnet.server.http.middleware import Middleware
from dfbnet.server.http.openapi import describe_key
from dfbnet.server.settings import Settings

_PAGE = Path(__file__).with_name("page")


def create_app(
    models: Sequence[Model], settings: Settings, reload_on_sighup: bool = False
) -> Middleware:
    engine = Engine(models, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with engine.running(), asyncio.TaskGroup() as reloads:
            if not (reload_on_sighup and hasattr(signal, "SIGHUP")):
                yield
                return
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGHUP, lambda: reloads.create_task(engine.reload()))
            yield
            loop.add_signal_handler(signal.SIGHUP, lambda: None)

    app = FastAPIOffline(
        title="dfbnet",
        summary="Answers each image from the earliest exit that is sure of it.",
        version=version("dfbnet"),
        lifespan=lifespan,
        static_url="/assets",
        # Else Swagger UI sends the address of the schema to its makers' validator.
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.engine = engine
    app.include_router(routes.router)
    app.include_router(kserve.router)
    app.get("/", include_in_schema=False)(_page)
    app.mount("/page", StaticFiles(directory=_PAGE))
    handle_errors(app)
    if settings.api_key:
        describe_key(app)
    return Middleware(app, engine, routes.DIRECT_POSTS)


async def _page() -> FileResponse:
    return FileResponse(_PAGE / "index.html")
