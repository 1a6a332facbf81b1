"""The limits on a connection that no setting of uvicorn gives.

- `--max-connections`. uvicorn's `limit_concurrency` refuses requests, and leaves sockets open.
- `--upload-timeout`, for headers that never end and for a reply that is never read.
- 64 KiB of headers. Only uvicorn's h11 parser has such a limit, and it costs a third more CPU.
- A client that pipelines is read no faster than it is answered.
- After an early refusal, the rest of the request is read and dropped. Closing a socket with unread
  data would reset it, and the client would lose the refusal.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.errors import OverloadedError, UploadTimeoutError
from dfbnet.server.http.admitted_request import BODY_ARRIVED
from dfbnet.server.http.errors import error_response
from dfbnet.server.http.request_splitter import RequestSplitter
from dfbnet.server.settings import Limits

_CONNECTION = "dfbnet.connection"
# A connection past the limit must not keep its descriptor for long.
_OVERLOAD_SECONDS = 1


def with_connections(app: ASGIApp) -> ASGIApp:
    """Joins each request to its `LimitedConnection`, which must hear when it is answered."""

    async def wrapper(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        connection: LimitedConnection = scope["state"].pop(_CONNECTION)
        scope[BODY_ARRIVED] = not connection.requests.in_body
        try:
            await app(scope, receive, send)
        finally:
            connection.on_answered()

    return wrapper


class LimitedConnection(asyncio.Protocol):
    """Stands between a socket and uvicorn: the protocol of one, and the transport of the other."""

    def __init__(
        self, limits: Limits, accepted: set[object], app_state: dict[str, Any], **arguments: Any
    ) -> None:
        """`accepted` holds the port's open connections. uvicorn gives the other arguments."""
        self._limits, self._accepted = limits, accepted
        self._timeout = limits.upload_timeout
        arguments["app_state"] = app_state | {_CONNECTION: self}
        self._uvicorn: asyncio.Protocol = HttpToolsProtocol(**arguments)
        self.requests = RequestSplitter()
        self._unsent: list[bytes] = []
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._is_detached = self._uvicorn_has_paused = False

    def on_answered(self) -> None:
        self._flush()
        self.requests.unanswered -= 1
        # An idle connection is left to uvicorn's keep-alive timer.
        if not (self.requests.is_idle or self.is_closing()):
            self._forward()

    # The socket's protocol.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self.get_extra_info = transport.get_extra_info
        self._uvicorn.connection_made(cast(asyncio.Transport, self))
        if len(self._accepted) < self._limits.max_connections:
            self._accepted.add(self)
            self._start_timer("read", self._on_read_timeout)
        else:
            self._timeout = _OVERLOAD_SECONDS
            self._refuse(OverloadedError("there are too many connections; try again shortly"))

    def data_received(self, data: bytes) -> None:
        if not self._is_detached:
            self.requests.buffer += data
            self._forward()

    def eof_received(self) -> None:
        self._close(linger=False)

    def pause_writing(self) -> None:
        self._start_timer("write", self._socket.abort)
        self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        self._stop_timer("write")
        self._uvicorn.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._accepted.discard(self)
        self._detach()
        for name in [*self._timers]:
            self._stop_timer(name)

    # uvicorn's transport.

    def write(self, data: bytes) -> None:
        """An answer's head and body go out in one system call. `100 Continue` cannot wait."""
        self._unsent.append(data)
        if self.requests.in_body:
            self._flush()

    def pause_reading(self) -> None:
        self._uvicorn_has_paused = True
        self._update_reading()

    def resume_reading(self) -> None:
        self._uvicorn_has_paused = False
        self._update_reading()

    def is_closing(self) -> bool:
        return self._is_detached or self._socket.is_closing()

    def close(self) -> None:
        self._close(linger=not self.requests.is_idle)

    def _forward(self) -> None:
        try:
            for part in self.requests.parts():
                self._uvicorn.data_received(part)
        except DfbnetError as error:
            self._refuse(error)
        self._update_reading()
        # While a request is open, the application times its body and its answer.
        if self.requests.unanswered:
            self._stop_timer("read")
        elif not self.is_closing():
            self._start_timer("read", self._on_read_timeout)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self.is_closing():
            self._socket.writelines(unsent)

    def _update_reading(self) -> None:
        if not self.is_closing():
            must_wait = self._uvicorn_has_paused or self.requests.is_full
            (self._socket.pause_reading if must_wait else self._socket.resume_reading)()

    def _on_read_timeout(self) -> None:
        if self.requests.is_idle or self.requests.in_body:
            self._close(linger=False)
        else:
            late = f"the headers did not arrive within {self._timeout:g} s"
            self._refuse(UploadTimeoutError(late))

    def _refuse(self, error: DfbnetError) -> None:
        reply = error_response("", error)
        status = HTTPStatus(reply.status_code)
        headers = dict(reply.raw_headers) | {b"connection": b"close"}
        lines = [f"HTTP/1.1 {status} {status.phrase}".encode(), *map(b": ".join, headers.items())]
        self.write(b"\r\n".join([*lines, b"", reply.body]))
        self._close(linger=True)

    def _close(self, linger: bool) -> None:
        """To linger is to end the output, and drop the input until the client closes."""
        self._flush()
        if self.is_closing():
            return
        # A client that neither reads nor closes would keep the socket for ever.
        self._start_timer("close", self._socket.abort)
        if linger:
            self._detach()
            self._socket.resume_reading()
            # The client may have reset the connection.
            with suppress(OSError):
                self._socket.write_eof()
        else:
            self._socket.close()

    def _detach(self) -> None:
        """uvicorn hears no more of this connection."""
        if not self._is_detached:
            self._is_detached = True
            self.requests.close()
            self._uvicorn.connection_lost(None)
            self._uvicorn = asyncio.Protocol()

    def _start_timer(self, name: str, on_timeout: Callable[[], None]) -> None:
        if name not in self._timers:
            self._timers[name] = asyncio.get_running_loop().call_later(self._timeout, on_timeout)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
