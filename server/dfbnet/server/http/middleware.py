"""What every request gets: an id, the check of the API key, a count and a log line.

This is plain ASGI around FastAPI, so that refusing a request costs far less than serving it.
"""

import logging
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from time import perf_counter
from typing import TypeAlias

from fastapi import FastAPI, Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dfbnet.engines.errors import DfbnetError, shortage
from dfbnet.server.core.api_key import check_key
from dfbnet.server.core.service import InferenceService
from dfbnet.server.http.admitted_request import SERVICE
from dfbnet.server.http.errors import error_response, route_path
from dfbnet.server.http.prefix import under_prefix, with_relative_location

log = logging.getLogger(__name__)

Handler: TypeAlias = Callable[[Request], Awaitable[Response]]

# Health checks, and pages that reveal nothing about the models.
_OPEN = re.compile(r"/?|/(page|assets)/.*|(/v2)?/health/(live|ready)|/docs|/redoc|/openapi\.json")
_USABLE_ID = re.compile(rb"[\w.:-]{1,128}")
_COUNTED_ROUTES = {"/classify", "/classify/batch", "/model", "/history", "/metrics"}
_OUR_HEADERS = ["Server-Timing", "X-Request-ID", "X-Model-Version", "Retry-After"]


class Middleware:
    """Calls the routes in `direct_posts` itself, for speed alone.

    They are ordinary routes of `app` too, but FastAPI's layers add about 0.1 ms to a request, which
    is a third of a small image's CPU time.
    """

    def __init__(
        self, app: FastAPI, service: InferenceService, direct_posts: Mapping[str, Handler]
    ) -> None:
        self._app = app
        self._direct_posts = direct_posts
        self.service = service
        self._key = service.settings.key_bytes
        self._prefix = service.settings.path_prefix
        self._serve: ASGIApp = self._answer
        if origins := service.settings.cors_origins:
            # Around the check of the key, which a browser's preflight does not carry.
            self._serve = CORSMiddleware(
                self._answer,
                allow_origins=[item.strip().rstrip("/") for item in origins.split(",")],
                allow_methods=["GET", "HEAD", "POST"],
                allow_headers=["*"],
                expose_headers=_OUR_HEADERS,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if scope["method"] == "HEAD":
            # A copy: the server reads the original method to leave the body out.
            scope = {**scope, "method": "GET"}
        if self._prefix or scope["path"].startswith("//"):
            scope = under_prefix(scope, self._prefix)
        await self._serve(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = perf_counter(), 0
        headers, path = dict(scope["headers"]), route_path(scope)
        request_id = headers.get(b"x-request-id", b"")
        if not request_id or not _USABLE_ID.fullmatch(request_id):
            request_id = b"%032x" % random.getrandbits(128)

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                sent = with_relative_location(status, message["headers"])
                message["headers"] = [*sent, (b"x-request-id", request_id)]
                self._record(scope["method"], path, status, request_id, perf_counter() - started)
            return send(message)

        scope[SERVICE] = self.service
        try:
            if self._key and not _OPEN.fullmatch(path):
                check_key(self._key, headers)
            if scope["method"] == "POST" and (handler := self._direct_posts.get(path)):
                response = await handler(Request(scope, receive))
                await response(scope, receive, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        except Exception as error:
            if not isinstance(error := shortage(error) or error, DfbnetError):
                log.exception("Request failed", extra={"request_id": request_id.decode()})
                error = DfbnetError(f"an internal error; the log has it as {request_id.decode()}")
            if not status:
                await error_response(path, error)(scope, receive, send_with_id)

    def _record(
        self, method: str, path: str, status: int, request_id: bytes, seconds: float
    ) -> None:
        # Paths are the client's to choose, and a metric's labels must be few.
        route = path if path in _COUNTED_ROUTES else "/v2" if path.startswith("/v2") else "other"
        request = {"request_id": request_id.decode(), "method": method, "path": path}
        self.service.note_request(route, status, seconds, request)
