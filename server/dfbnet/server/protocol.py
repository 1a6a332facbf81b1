"""HTTP/1.1 for clients that offer HTTP/2, as Java's and `curl --http2` do."""

import re

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)


class Protocol(HttpToolsProtocol):
    """httptools skips the body of such a request, so its connection goes to the slower h11."""

    _fresh = True

    def data_received(self, data: bytes) -> None:
        fresh, self._fresh = self._fresh, False
        if not (fresh and _UPGRADE.search(data.partition(b"\r\n\r\n")[0])):
            super().data_received(data)
            return
        self._unset_keepalive_if_required()
        self.connections.discard(self)
        other = H11Protocol(self.config, self.server_state, self.app_state, self.loop)
        self.transport.set_protocol(other)
        other.connection_made(self.transport)
        other.data_received(data)
