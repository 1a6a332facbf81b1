"""Calls between the owner and one of its front ends. Those that pile up go in one write.

They are pickled, which is safe on a socket pair that no other process can reach.
"""

import asyncio
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, Generic, TypeVar, cast

from dfbnet.engines.errors import BackendError

Item = TypeVar("Item")

_LENGTH = struct.Struct("<Q")
_GONE = "a process of this server has ended"


class Batcher(Generic[Item]):
    """Any thread adds items, and the event loop wakes once for all that have come by then."""

    def __init__(self, handle: Callable[[list[Item]], None]) -> None:
        self._handle = handle
        self._loop = asyncio.get_running_loop()
        self._items = deque[Item]()
        self._is_due = False

    def add(self, item: Item) -> None:
        self._items.append(item)
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        self._is_due = False
        if items := [self._items.popleft() for _ in range(len(self._items))]:
            self._handle(items)


class Link(asyncio.Protocol):
    """`tell` and `ask` name a method of the receiver at the other end. Calls keep their order."""

    def __init__(self, receiver: object) -> None:
        self.closed = asyncio.Event()
        self._receiver = receiver
        self._outbox = Batcher[tuple[str, tuple[Any, ...], int | None]](self._write)
        self._unread = bytearray()
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._replying = set[asyncio.Task[None]]()

    async def open(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def tell(self, method: str, *arguments: Any) -> None:
        self._outbox.add((method, arguments, None))

    async def ask(self, method: str, *arguments: Any) -> Any:
        """What the receiver's coroutine returns or raises."""
        if self.closed.is_set():
            raise BackendError(_GONE)
        number = next(self._numbers)
        reply = self._awaited[number] = asyncio.get_running_loop().create_future()
        self._outbox.add((method, arguments, number))
        try:
            return await reply
        finally:
            del self._awaited[number]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        for number in self._awaited:
            self._settle(number, None, BackendError(_GONE))

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                return
            calls = pickle.loads(unread[_LENGTH.size : end])
            del unread[:end]
            for method, arguments, number in calls:
                if not method:
                    self._settle(number, *arguments)
                elif number is None:
                    getattr(self._receiver, method)(*arguments)
                else:
                    task = asyncio.create_task(self._reply(method, arguments, number))
                    self._replying.add(task)
                    task.add_done_callback(self._replying.discard)

    async def _reply(self, method: str, arguments: tuple[Any, ...], number: int) -> None:
        outcome: tuple[Any, Exception | None]
        try:
            outcome = (await getattr(self._receiver, method)(*arguments), None)
        except Exception as error:
            outcome = (None, error)
        # A reply is a call with no method.
        self._outbox.add(("", outcome, number))

    def _settle(self, number: int, result: object, error: Exception | None) -> None:
        reply = self._awaited.get(number)
        if reply is None or reply.done():
            return
        if error:
            reply.set_exception(error)
        else:
            reply.set_result(result)

    def _write(self, calls: list[Any]) -> None:
        if not self._transport.is_closing():
            content = pickle.dumps(calls, pickle.HIGHEST_PROTOCOL)
            self._transport.write(_LENGTH.pack(len(content)) + content)
