"""Paths behind a proxy, which may strip a prefix, and may speak another scheme to the client."""

from urllib.parse import urlsplit

from starlette.types import Scope

_REDIRECT = 307


def under_prefix(scope: Scope, prefix: str) -> Scope:
    """Adds the prefix where it is missing: a proxy may strip it, and probes need not know it."""
    # nginx leaves two slashes if it strips `/vision` and adds `/`.
    path = f"/{scope['path'].lstrip('/')}"
    if not f"{path}/".startswith(f"{prefix}/"):
        path = prefix + path
    return {**scope, "path": path, "root_path": prefix}


def with_relative_location(
    status: int, headers: list[tuple[bytes, bytes]]
) -> list[tuple[bytes, bytes]]:
    """The router redirects to add or drop a trailing slash. Only the client knows the full URL."""
    if status != _REDIRECT:
        return headers
    return [(name, _relative(value) if name == b"location" else value) for name, value in headers]


def _relative(location: bytes) -> bytes:
    url = urlsplit(location)
    last = url.path.rstrip(b"/").rpartition(b"/")[2]
    path = b"./%b/" % last if url.path.endswith(b"/") else b"../%b" % last
    return b"%b?%b" % (path, url.query) if url.query else path
