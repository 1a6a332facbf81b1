"""How a request waits for other threads."""

import asyncio
from typing import Any, TypeVar

Value = TypeVar("Value")


def call_from_thread(loop: asyncio.AbstractEventLoop, *call: Any) -> None:
    """Cancelled work may end after the loop has closed."""
    if not loop.is_closed():
        loop.call_soon_threadsafe(*call)


def resolve(future: asyncio.Future[Value], value: Value) -> None:
    """The first value stands, and a future that was cancelled takes none."""
    if not future.done():
        future.set_result(value)
