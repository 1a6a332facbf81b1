"""How a request waits for other threads."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


def call_from_thread(loop: asyncio.AbstractEventLoop, *call: Any) -> None:
    """Work that was given up may end after the loop has."""
    if not loop.is_closed():
        loop.call_soon_threadsafe(*call)


def resolve(future: asyncio.Future[Value], value: Value) -> None:
    """The first value stands, and a future that was cancelled takes none."""
    if not future.done():
        future.set_result(value)


class Mailbox(Generic[Value]):
    """Brings items from other threads to the event loop, which wakes once for all that wait."""

    def __init__(self, handle: Callable[[Value], None]) -> None:
        self._handle = handle
        self._items = deque[Value]()
        self._is_due = False

    def put(self, loop: asyncio.AbstractEventLoop, item: Value) -> None:
        """It adds before it looks, and the loop clears before it takes."""
        self._items.append(item)
        if not self._is_due:
            self._is_due = True
            call_from_thread(loop, self._deliver)

    def _deliver(self) -> None:
        self._is_due = False
        while self._items:
            self._handle(self._items.popleft())
