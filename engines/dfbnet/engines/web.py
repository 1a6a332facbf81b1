"""fsspec's file system for HTTP, with URLs sent as written, retries, and the status of errors."""

import asyncio
import random
import string
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
from fsspec.asyn import sync_wrapper
from fsspec.implementations.http import HTTPFileSystem, HTTPStreamFile
from yarl import URL

_RETRIED = (408, 429, 500, 502, 503, 504)
# Seconds before each retry, unless Retry-After asks for longer.
BACKOFF = (0.25, 0.5, 1, 2, 4)
_MAX_WAIT = 120


class WebFileSystem(HTTPFileSystem):  # type: ignore[misc]
    cachable = False

    def __init__(self) -> None:
        settings = {
            "middlewares": (_with_retries,),
            "requote_redirect_url": False,
            # Sizes and ranges are then those of the file.
            "headers": {"Accept-Encoding": "identity"},
            # The default timeout covers a whole shard, and includes the waits between retries.
            "timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=120),
        }
        super().__init__(client_kwargs=settings)

    def encode_url(self, url: str) -> URL:
        """Quotes only what is illegal in a request, since any other change can void a signature."""
        written = URL(quote(url, string.punctuation, errors="surrogateescape"), encoded=True)
        return written if url.isascii() else written.with_host(URL(url).host or "")

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """Uses GET and not HEAD, since a signed URL is valid for one method."""
        session = await self.set_session()
        async with session.get(self.encode_url(url), headers={"Range": "bytes=0-0"}) as response:
            # An empty file has no range to give.
            if response.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                _check_status(response, url)
            has_ranges = response.status == HTTPStatus.PARTIAL_CONTENT
            whole = response.headers.get("Content-Range", "").rpartition("/")[2]
            size = (
                int(whole) if whole.isdecimal() else None if has_ranges else response.content_length
            )
            marks = {
                key: mark
                for key in ("ETag", "Last-Modified")
                if (mark := response.headers.get(key))
            }
        return {"name": url, "type": "file", "size": size, "partial": has_ranges, **marks}

    async def _cat_file(self, url: str, start: int, end: int) -> bytes:
        """The file's first bytes. A server may ignore a range, so this stops reading instead."""
        assert start == 0
        session = await self.set_session()
        async with session.get(self.encode_url(url)) as response:
            _check_status(response, url)
            try:
                content: bytes = await response.content.readexactly(end)
            except asyncio.IncompleteReadError as whole:
                content = whole.partial
        return content

    info, cat_file = sync_wrapper(_info), sync_wrapper(_cat_file)

    def _open(self, path: str, *arguments: Any, **options: Any) -> Any:
        file = super()._open(path, *arguments, **options)
        if isinstance(file, HTTPStreamFile):
            # fsspec's stream claims to be seekable, but is not.
            file.seekable = lambda: False
        return file


def _check_status(response: aiohttp.ClientResponse, url: str) -> None:
    if response.status == HTTPStatus.NOT_FOUND:
        raise FileNotFoundError(url)
    response.raise_for_status()


async def _with_retries(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    for backoff in BACKOFF if request.method == "GET" else ():
        asked = 0.0
        try:
            response = await send(request)
        except aiohttp.ClientConnectorError:
            # A host that is unknown or closed is rarely back in seconds, and a list may have many.
            raise
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
            pass
        else:
            asked = _retry_after(response)
            if response.status not in _RETRIED or asked > _MAX_WAIT:
                return response
            response.close()
        await asyncio.sleep(max(asked, backoff * random.uniform(0.5, 1.5)))
    return await send(request)


def _retry_after(response: aiohttp.ClientResponse) -> float:
    if (value := response.headers.get("Retry-After", "0")).isdecimal():
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0
