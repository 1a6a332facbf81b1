"""Object storage, and whatever else fsspec reaches by URL. fsspec is imported on demand."""

import io
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from http.client import responses
from typing import Any, TypeAlias

from dfbnet.engines.errors import DfbnetError, UnreadableError, first_line, missing_extra

# fsspec's `info` for a file. Every file system gives name, size and type.
Details: TypeAlias = dict[str, Any]

# Concurrent requests in one process, to hide their latency.
REQUESTS_AT_ONCE = 32

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://[^/]*")
_S3 = ("s3://", "s3a://")
_WEB = ("http://", "https://")
# A URL's user and password, and its query, which may be a signature.
_USER, _QUERY = re.compile(r"(?<=://)[^/?\s]*@"), re.compile(r"(https?://[^?]*)\?\S*")
_WILDCARD = re.compile(r"[*?[]")
_OPENING = threading.Lock()
_HTTP_REFUSALS = (400, 401, 403, 410, 451)
_CHANGE_MARKS = ("ETag", "etag", "mtime", "last_modified", "Last-Modified")


def is_url(source: str) -> bool:
    return _ORIGIN.match(source) is not None


def without_query(name: str) -> str:
    """In a path or a bucket's key, a question mark is part of the name."""
    return name.partition("#")[0].partition("?")[0] if name.startswith(_WEB) else name


def redacted(text: str) -> str:
    """Removes credentials and queries from URLs, for a message or a log."""
    return _QUERY.sub(r"\1?...", _USER.sub("", text))


def filesystem(url: str) -> Any:
    origin = _ORIGIN.match(url)
    assert origin is not None
    # Without the lock, each reading thread would open its own session, which takes seconds.
    with _OPENING:
        return _filesystem(origin[0])


@cache
def _filesystem(origin: str) -> Any:
    """Takes only the origin, since fsspec would take a `::` in a file's name for its own syntax."""
    import fsspec

    # fsspec logs the traceback of each failed read, as well as raising it.
    logging.getLogger("fsspec").addHandler(logging.NullHandler())
    try:
        if origin.startswith(_WEB):
            from dfbnet.engines.web import WebFileSystem

            return WebFileSystem()
        system = fsspec.url_to_fs(origin, skip_instance_cache=True)[0]
    except ImportError as error:
        if origin.startswith(_S3):
            raise missing_extra(redacted(origin), "s3") from error
        raise DfbnetError(redacted(f"cannot use {origin}: {error}")) from error
    except ValueError as error:
        # A typo in one line of a list must not stop the others.
        raise UnreadableError(redacted(f"cannot use {origin}: {error}")) from error
    system.dircache.use_listings_cache = False
    if origin.startswith(_S3):
        system.config_kwargs = {"max_pool_connections": REQUESTS_AT_ONCE} | system.config_kwargs
    return system


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Each storage library has its own exceptions, for missing credentials or a lost connection."""
    try:
        yield
    except (OSError, DfbnetError, MemoryError):
        raise
    except Exception as error:
        is_refusal = getattr(error, "status", None) in _HTTP_REFUSALS
        raise (PermissionError if is_refusal else OSError)(reason(error)) from error


def reason(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):
        return "No such file or directory"
    if (status := getattr(error, "status", None)) in responses:
        hint = "; check the URL's signature or credentials" if status in (401, 403) else ""
        return f"the server answered {status} {responses[status]}{hint}"
    return redacted(getattr(error, "strerror", None) or first_line(error))


def details_of(url: str) -> Details:
    with as_os_errors():
        details: Details = filesystem(url).info(url)
    return details


def change_mark(details: Details) -> str:
    """A value that changes when the file is rewritten."""
    return next((str(details[key]) for key in _CHANGE_MARKS if key in details), "")


def read_url(url: str, limit: int) -> bytes:
    try:
        with as_os_errors():
            content: bytes = filesystem(url).cat_file(url, start=0, end=limit)
    except OSError as error:
        # S3's answer to a range in an empty object.
        if "InvalidRange" in str(error.__cause__):
            return b""
        raise
    return content


def open_location(location: str) -> io.BufferedReader:
    """A path or a URL, to be read from start to end."""
    if not is_url(location):
        return open(location, "rb")  # noqa: PTH123
    with as_os_errors():
        return io.BufferedReader(filesystem(location).open(location, cache_type="adaptive"), 2**20)


def files_under(url: str) -> Iterator[tuple[str, Details]]:
    """Each file's path below `url`, and its details. Only one page or folder is held in memory."""
    from fsspec.core import strip_protocol

    system = filesystem(url)
    with as_os_errors():
        root = strip_protocol(url).rstrip("/") + "/"
        if url.startswith(_S3):
            yield from _objects_under(system, root)
            return
        for path, item in _matches(system, root.rstrip("/"), ["**"]):
            if item["type"] != "directory":
                yield path.removeprefix(root), item


def urls_matching(pattern: str) -> dict[str, Details]:
    from fsspec.core import strip_protocol

    system = filesystem(pattern)
    with as_os_errors():
        path = strip_protocol(pattern)
        root = _WILDCARD.split(path)[0].rpartition("/")[0]
        # The part that fsspec leaves out of the names that it gives.
        start = pattern.rstrip("/").removesuffix(path.rstrip("/"))
        parts = path.removeprefix(root).strip("/").split("/")
        return {start + name: item for name, item in _matches(system, root, parts)}


def _matches(system: Any, folder: str, parts: list[str]) -> Iterator[tuple[str, Details]]:
    """fsspec's `walk` and `glob` silently skip a subfolder that they cannot list."""
    part, *rest = parts
    if part == "**" and rest:
        yield from _matches(system, folder, rest)
    for item in system.ls(folder, detail=True):
        path = item["name"].rstrip("/")
        if path == folder or not fnmatchcase(path.rpartition("/")[2], part):
            continue
        if not rest:
            yield path, item
        if item["type"] == "directory" and (deeper := parts if part == "**" else rest):
            yield from _matches(system, path, deeper)


def _objects_under(system: Any, root: str) -> Iterator[tuple[str, Details]]:
    """s3fs would list a whole folder at once, and one folder often holds millions of objects."""
    bucket, _, prefix = root.partition("/")
    request = {"Bucket": bucket, "Prefix": prefix}
    while True:
        page = system.call_s3("list_objects_v2", **request, **system.req_kw)
        for item in page.get("Contents", ()):
            # Consoles make an empty object to stand for a folder.
            if not item["Key"].endswith("/"):
                yield item["Key"].removeprefix(prefix), item | {"size": item["Size"]}
        if not page["IsTruncated"]:
            return
        request["ContinuationToken"] = page["NextContinuationToken"]
