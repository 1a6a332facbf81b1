"""Gives up on a request that has expired, or whose client has gone."""

import asyncio

from fastapi import Request

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.job import Done, settle
from dfbnet.server.http.errors import ClientGoneError, DeadlineError

# In seconds. Most answers come sooner, and are spared the cost of a task that watches the client.
_UNWATCHED = 0.05


async def while_wanted(done: Done, request: Request, deadline: float) -> None:
    """Waits for `done`. The whole body must have been read."""
    loop = done.get_loop()
    expiry = loop.time() + deadline

    async def watch_client() -> None:
        if (await request.receive())["type"] == "http.disconnect":
            settle(done, ClientGoneError("the client left before its answer"))

    def expire() -> None:
        settle(done, DeadlineError(f"no answer within the deadline of {deadline:g} s"))

    def start_watching() -> None:
        pending.extend((loop.create_task(watch_client()), loop.call_at(expiry, expire)))

    pending: list[asyncio.Handle | asyncio.Task[None]] = []
    pending.append(loop.call_later(min(_UNWATCHED, deadline), start_watching))
    try:
        if error := await done:
            raise error.bare() if isinstance(error, DfbnetError) else error
    finally:
        while pending:
            pending.pop().cancel()
