"""Object storage, and whatever else fsspec reaches by URL. It is imported only for a URL."""

import io
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

from dfbnet.engines.errors import DfbnetError, ImageError, first_line, missing_extra

# What fsspec says of a file. The keys that all file systems have are name, size and type.
Details: TypeAlias = dict[str, Any]

# What one process has under way, to hide each request's wait.
REQUESTS_AT_ONCE = 32

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://[^/]*")
_S3 = ("s3://", "s3a://")
_OPENING = threading.Lock()
_HTTP_REFUSALS = (400, 401, 403, 410, 451)
_CHANGE_MARKS = ("ETag", "etag", "mtime", "last_modified")


def is_url(source: str) -> bool:
    return _ORIGIN.match(source) is not None


def filesystem(url: str) -> Any:
    origin = _ORIGIN.match(url)
    assert origin is not None
    # Or each thread that reads would open a session of its own, which takes seconds in all.
    with _OPENING:
        return _filesystem(origin[0])


@cache
def _filesystem(origin: str) -> Any:
    """By the host alone, since fsspec would take a `::` in a file's name for its own syntax."""
    import fsspec

    # Else Python would print the traceback of each failed read, which is also raised.
    logging.getLogger("fsspec").addHandler(logging.NullHandler())
    try:
        system = fsspec.url_to_fs(origin, skip_instance_cache=True)[0]
    except ImportError as error:
        if origin.startswith(_S3):
            raise missing_extra(origin, "s3") from error
        raise DfbnetError(f"cannot use {origin}: {error}") from error
    except ValueError as error:
        # A slip in one line of a list, which must not end the others.
        raise ImageError(f"cannot use {origin}: {error}") from error
    system.dircache.use_listings_cache = False
    if origin.startswith(_S3):
        system.config_kwargs = {"max_pool_connections": REQUESTS_AT_ONCE} | system.config_kwargs
    return system


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Each storage library has its own types, for missing credentials or a lost connection."""
    try:
        yield
    except (OSError, DfbnetError, MemoryError):
        raise
    except Exception as error:
        is_refusal = getattr(error, "status", None) in _HTTP_REFUSALS
        raise (PermissionError if is_refusal else OSError)(first_line(error)) from error


def reason(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):
        return "No such file or directory"
    return getattr(error, "strerror", None) or first_line(error)


def details_of(url: str) -> Details:
    with as_os_errors():
        details: Details = filesystem(url).info(url)
    return details


def change_mark(details: Details) -> str:
    """It differs once the file has been written again."""
    return next((str(details[key]) for key in _CHANGE_MARKS if key in details), "")


def read_url(url: str, most: int | None = None) -> bytes:
    with as_os_errors():
        content: bytes = filesystem(url).cat_file(url, start=0 if most else None, end=most)
    return content


def open_location(location: str) -> io.BufferedReader:
    """A path or a URL, to be read from start to end."""
    if not is_url(location):
        return open(location, "rb")  # noqa: PTH123
    with as_os_errors():
        return io.BufferedReader(filesystem(location).open(location, cache_type="adaptive"), 2**20)


def files_under(url: str) -> Iterator[tuple[str, Details]]:
    """Each with its path below `url`. Only a page of the listing, or a folder, is in memory."""
    system = filesystem(url)
    with as_os_errors():
        root = system._strip_protocol(url).rstrip("/") + "/"
        if url.startswith(_S3):
            yield from _objects_under(system, root)
            return
        for _, _, files in system.walk(url, detail=True, on_error="raise"):
            yield from ((item["name"].removeprefix(root), item) for item in files.values())


def urls_matching(pattern: str) -> dict[str, Details]:
    system = filesystem(pattern)
    with as_os_errors():
        # The part that fsspec leaves out of the names that it gives.
        start = pattern.removesuffix(system._strip_protocol(pattern))
        return {start + path: item for path, item in system.glob(pattern, detail=True).items()}


def _objects_under(system: Any, root: str) -> Iterator[tuple[str, Details]]:
    """s3fs would gather a folder whole, and a bucket's millions often lie in one."""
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
