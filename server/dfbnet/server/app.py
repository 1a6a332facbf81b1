"""Puts the application together: one service, behind every transport."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

import dfbnet.server.kserve.http as kserve
from dfbnet.engines.model import Model
from dfbnet.server.core.local_host import LocalHost
from dfbnet.server.core.service import InferenceService
from dfbnet.server.http import pages, routes
from dfbnet.server.http.errors import handle_errors
from dfbnet.server.http.middleware import Middleware
from dfbnet.server.http.openapi import describe_key
from dfbnet.server.kserve.repository import OriginalModel, TritonRepository, check_fit, read_configs
from dfbnet.server.settings import Address, Settings


def create_app(
    models: Sequence[Model],
    settings: Settings,
    reload_on_sighup: bool = False,
    address: Address | None = None,
) -> Middleware:
    """An application whose models run in this process."""
    configs = read_configs(settings)
    host = LocalHost(models, settings, None, partial(check_fit, configs), reload_on_sighup)
    address = address or Address()
    return app_around(InferenceService(host, settings), address, configs)


def app_around(
    service: InferenceService,
    address: Address,
    configs: Sequence[OriginalModel],
    on_ready: Callable[[], None] = lambda: None,
) -> Middleware:
    repository = TritonRepository(service, configs)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with service.running(), AsyncExitStack() as stack:
            if address.grpc_port:
                from dfbnet.server.grpc.server import GrpcServer
                from dfbnet.server.kserve.grpc import Servicer

                grpc = GrpcServer(service, Servicer(service, repository).methods(), address)
                await stack.enter_async_context(grpc.serving())
            on_ready()
            yield

    app = FastAPIOffline(
        title="dfbnet",
        summary="Answers each image from the earliest exit that is sure of it.",
        version=version("dfbnet"),
        lifespan=lifespan,
        static_url="/assets",
        docs_url=None,
        redoc_url=None,
        # A relative address stays correct behind any proxy.
        servers=[{"url": service.settings.path_prefix or "."}],
    )
    app.state.repository = repository
    app.include_router(routes.router)
    app.include_router(kserve.router)
    app.include_router(pages.router)
    app.mount("/page", StaticFiles(directory=pages.FOLDER))
    handle_errors(app)
    if service.settings.api_key:
        describe_key(app)
    return Middleware(app, service, routes.DIRECT_POSTS)
