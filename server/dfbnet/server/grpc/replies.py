"""Bounds the memory of replies that clients have yet to read.

grpcio cannot take back a reply, so a client that never reads keeps it for as long as it stays
connected. Replies are therefore outside the queue, where they would shut out other clients.
"""

from collections import Counter

from dfbnet.server.core.errors import OverloadedError

# What a connection may leave unread, whatever the others have.
_LEAST_BYTES = 256 * 1024
# grpcio's own state for a call that it keeps open.
_CALL_BYTES = 8 * 1024


def footprint(reply: bytes) -> int:
    """grpcio holds a copy."""
    return 2 * len(reply) + _CALL_BYTES


class UnreadReplies:
    """A connection may hold half of what is free, so that some always is. A lone reply fits."""

    def __init__(self, capacity: float) -> None:
        self._capacity = capacity
        self._total = 0
        self._by_peer = Counter[str]()

    def hold(self, peer: str, size: int) -> None:
        allowed = max((self._capacity - self._total) / 2, _LEAST_BYTES)
        if self._total and self._by_peer[peer] + size > allowed:
            raise OverloadedError("too many replies are unread; read yours, and try again")
        self._total += size
        self._by_peer[peer] += size

    def release(self, peer: str, size: int) -> None:
        self._total -= size
        self._by_peer[peer] -= size
        if not self._by_peer[peer]:
            del self._by_peer[peer]
