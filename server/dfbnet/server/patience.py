"""Gives up on a request that has expired, or whose client has gone."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request

from dfbnet.server.errors import ClientGoneError, DeadlineError


@asynccontextmanager
async def while_wanted(request: Request, deadline: float) -> AsyncIterator[None]:
    """Cancels what it surrounds. The whole body must have been read."""
    gone = False

    async def watch(timeout: asyncio.Timeout) -> None:
        nonlocal gone
        gone = (await request.receive())["type"] == "http.disconnect"
        if gone and not timeout.expired():
            timeout.reschedule(0)

    try:
        async with asyncio.timeout(deadline) as timeout:
            watcher = asyncio.create_task(watch(timeout))
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if gone:
            raise ClientGoneError("the client left before its answer") from None
        raise DeadlineError(f"no answer within the deadline of {deadline:g} s") from None
