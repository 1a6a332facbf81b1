"""uvicorn's HTTP/1.1, with less work for each request, and for clients that offer HTTP/2."""

import asyncio
import re
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dfbnet.server.http.exchange import ARRIVED

_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)


class Protocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._fresh = True
        self._outbox = _Outbox(transport)

    def data_received(self, data: bytes) -> None:
        fresh, self._fresh = self._fresh, False
        if fresh and _UPGRADE.search(data.partition(b"\r\n\r\n")[0]):
            self._hand_over(data)
        else:
            super().data_received(data)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        cast(dict[str, Any], self.scope)[ARRIVED] = True
        self.cycle.transport = cast(asyncio.Transport, self._outbox)

    def on_response_complete(self) -> None:
        self._outbox.flush()
        super().on_response_complete()

    def _hand_over(self, data: bytes) -> None:
        """httptools skips the body of a request that offers HTTP/2, as Java's do. h11 does not."""
        self._unset_keepalive_if_required()
        self.connections.discard(self)
        other = H11Protocol(self.config, self.server_state, self.app_state, self.loop)
        self.transport.set_protocol(other)
        other.connection_made(self.transport)
        other.data_received(data)


class _Outbox:
    """Collects an answer's head and body, which uvicorn would send apart. No route streams."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._parts: list[bytes] = []
        self.write = self._parts.append

    def flush(self) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(self._parts)
        self._parts.clear()

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
