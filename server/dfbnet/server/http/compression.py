"""Compressed bodies and messages."""

import asyncio
import zlib
from collections.abc import Callable

from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.settings import MIB

ENCODINGS = ("gzip", "deflate")


async def inflate(body: bytes, hold: Callable[[int], None]) -> bytes:
    """Inflates one stream in steps. `hold` gets the size so far, and raises past a limit."""
    # These window bits accept a gzip or a zlib header.
    inflater, parts = zlib.decompressobj(32 + zlib.MAX_WBITS), list[bytes]()
    try:
        for start in range(0, len(body), MIB):
            waiting = body[start : start + MIB]
            while not inflater.eof and (
                part := await asyncio.to_thread(inflater.decompress, waiting, MIB)
            ):
                parts.append(part)
                hold(sum(map(len, parts)))
                waiting = inflater.unconsumed_tail
            if inflater.eof and (inflater.unused_data or start + MIB < len(body)):
                raise BadRequestError(
                    "the body goes on after its compressed data ends; compress it in one piece"
                )
    except zlib.error as error:
        raise BadRequestError(f"the body cannot be decompressed: {error}") from error
    # The checksum comes last, so only the end shows that the data is right.
    if not inflater.eof:
        raise BadRequestError("the compressed body is cut short; send it again")
    return b"".join(parts)
