"""uvicorn, as dfbnet sets it up."""

import math
import socket
from functools import partial

import uvicorn

from dfbnet.server.http.connection import LimitedConnection, with_connections
from dfbnet.server.http.middleware import Middleware
from dfbnet.server.settings import Address


class HttpServer(uvicorn.Server):
    def __init__(self, app: Middleware, address: Address, log_level: int | None = None) -> None:
        settings = app.service.settings
        config = uvicorn.Config(
            with_connections(app),
            host=address.host,
            port=address.port,
            http=partial(LimitedConnection, settings, set()),  # type: ignore[arg-type]
            timeout_keep_alive=address.keep_alive,
            # By then every accepted request has been answered. Any client left is not reading.
            timeout_graceful_shutdown=math.ceil(settings.upload_timeout + settings.deadline) + 1,
            ws="none",
            proxy_headers=False,
            server_header=False,
            # A log line per request would cost a good part of what an early exit saves.
            access_log=False,
            log_config=None if settings.log_json else uvicorn.config.LOGGING_CONFIG,
            log_level=log_level,
        )
        super().__init__(config)
        self._closing = app.service.closing

    def stop(self) -> None:
        """As SIGTERM does."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # gRPC must stop accepting now, and the lifespan ends only after the last HTTP request.
        self._closing.set()
        await super().shutdown(sockets)
