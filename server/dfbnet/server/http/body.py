"""Reading a request's body within the limits on its size, its time and its JSON."""

import asyncio
import re
from collections.abc import AsyncGenerator
from typing import TypeVar

import numpy as np
from fastapi import Request
from pydantic import BaseModel
from starlette.types import Message

from dfbnet.server.http.errors import (
    BadRequestError,
    ClientGoneError,
    TooLargeError,
    UploadTimeoutError,
)
from dfbnet.server.settings import MIB, Limits

Document = TypeVar("Document", bound=BaseModel)

# In the scope of a request whose whole body is in. Reading that needs no timer.
ARRIVED = "dfbnet.arrived"

# Up to this size, parsing takes less time than handing the body to a thread.
_SMALL_BODY_BYTES = 2**16
_MAX_KEYS = 256
# The closing quote is optional, so that a string that never ends is still passed only once.
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def check_body_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_mib * MIB:
        raise TooLargeError(f"the body is over {limits.max_body_mib:g} MiB; send smaller images")


def check_image_count(count: int, limits: Limits) -> None:
    if count > limits.max_images:
        raise TooLargeError(f"a request takes at most {limits.max_images} images; split it up")


class Body:
    """A chunked body declares no length, so it is counted as it comes."""

    def __init__(self, request: Request, limits: Limits) -> None:
        self._request = request
        self._limits = limits
        self._expiry = asyncio.get_running_loop().time() + limits.upload_timeout
        self._received = 0
        self._more = True

    async def read(self) -> bytes:
        # Not through `chunks`: the loop keeps track of every generator, at a cost that shows.
        parts = []
        while self._more:
            parts.append(await self._next_chunk())
        return b"".join(parts)

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        while self._more:
            yield await self._next_chunk()

    async def _next_chunk(self) -> bytes:
        arrived = ARRIVED in self._request.scope
        message = await (self._request.receive() if arrived else self._receive_in_time())
        if message["type"] == "http.disconnect":
            raise ClientGoneError("the upload was cut short")
        chunk: bytes = message.get("body", b"")
        self._more = message.get("more_body", False)
        self._received += len(chunk)
        check_body_size(self._received, self._limits)
        self._request.scope["dfbnet.place"].grow(bytes_=self._received)
        return chunk

    async def _receive_in_time(self) -> Message:
        try:
            async with asyncio.timeout_at(self._expiry):
                return await self._request.receive()
        except TimeoutError:
            raise UploadTimeoutError(
                f"the body did not arrive within {self._limits.upload_timeout:g} s"
            ) from None


async def parse_json(
    text: bytes, schema: type[Document], limits: Limits, max_values: int, too_many: str
) -> Document:
    """Parsed, a small value takes many times its text, so they are counted first."""

    def parse() -> Document:
        openings = text.count(b"[") + text.count(b"{")
        values = openings + text.count(b",") + text.count(b'"') // 2
        # Each unknown key would become an error of its own. A `data:` prefix has a colon too.
        if values > max_values or text.count(b":") > _MAX_KEYS + limits.max_images:
            if _depth(text[:_SMALL_BODY_BYTES]) <= limits.max_json_depth:
                raise TooLargeError(f"the JSON holds too many values; {too_many}")
        elif openings <= limits.max_json_depth or _depth(text) <= limits.max_json_depth:
            # Windows PowerShell writes a byte-order mark.
            return schema.model_validate_json(text.removeprefix(b"\xef\xbb\xbf"))
        raise BadRequestError(f"Invalid JSON: it is nested more than {limits.max_json_depth} deep")

    # Not Starlette's pool, which ties an error, and with it the body, into a reference cycle.
    return parse() if len(text) <= _SMALL_BODY_BYTES else await asyncio.to_thread(parse)


def _depth(text: bytes) -> int:
    steps = _JSON_STRING.sub(b"", text).translate(_BRACKET_STEPS, _NOT_BRACKETS)
    return int(np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0))
