"""The API key, as any transport's headers carry it."""

import hmac
from collections.abc import Mapping

from dfbnet.server.core.errors import UnauthorisedError


def check_key(key: bytes, headers: Mapping[bytes, bytes]) -> None:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = (headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b"")
    if not any(hmac.compare_digest(item.strip(), key) for item in offered):
        raise UnauthorisedError("send the API key as `Authorization: Bearer KEY`")
