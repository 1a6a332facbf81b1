"""Parsing JSON within the limits on its depth and its number of values."""

import asyncio
import re
from typing import TypeVar

import numpy as np
from pydantic import BaseModel

from dfbnet.server.core.errors import BadRequestError, TooLargeError
from dfbnet.server.settings import Limits

Document = TypeVar("Document", bound=BaseModel)

# Up to this size, parsing takes less time than handing the body to a thread.
_SMALL_BODY_BYTES = 2**16
_MAX_KEYS = 256
# The closing quote is optional, so that a string that never ends is still scanned only once.
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


async def parse_json(
    text: bytes, schema: type[Document], limits: Limits, max_values: int, too_many: str
) -> Document:
    """Counts the values first, since a parsed value takes many times the memory of its text."""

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
