"""Typed calls between the owner and one of its workers, over a socket pair, in MessagePack.

Calls made in one turn of the event loop go in one write. Handlers start in the order of the calls,
except that a handler which needs no task starts as soon as its call is read.
It is a protocol, since asyncio's streams cost the owner about a tenth more for each image.
"""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import count
from typing import Any, Generic, TypeAlias, TypeVar, cast

import msgspec
from pydantic import BaseModel

from dfbnet.engines.errors import BackendError, DfbnetError, shortage
from dfbnet.server.core.errors import DeadlineError
from dfbnet.server.workers.messages import Cancel, Crashed, Done, Failed, Reply

log = logging.getLogger(__name__)

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")
Expected = TypeVar("Expected", bound=Reply)
# Takes the reply to a call, or what it raised.
Respond: TypeAlias = Callable[[Reply | Exception], None]

_LENGTH = struct.Struct("<Q")
_CANCELLED = Failed.of(DfbnetError("the call was cancelled"))
_GONE = Failed.of(BackendError("a process of this server has ended"))


class Link(asyncio.Protocol, Generic[Incoming, Outgoing]):
    """For the event loop only."""

    def __init__(
        self,
        incoming: object,
        handle: Callable[[Incoming], Coroutine[Any, Any, Reply | None]],
        begin: Callable[[Incoming, Respond], Callable[[], None] | None] = lambda *_: None,
    ) -> None:
        """`incoming` is the union of the messages that `handle` takes.

        `begin` sees each message first. It may start one with no task, to respond to later, and
        return its canceller.
        """
        self.closed = asyncio.Event()
        self._handle, self._begin = handle, begin
        self._loop = asyncio.get_running_loop()
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_from_pydantic)
        frame: Any = list[tuple[int, incoming | Reply | Cancel]]  # type: ignore[valid-type]
        self._decoder = msgspec.msgpack.Decoder(frame, dec_hook=_to_pydantic)
        self._unsent: list[msgspec.Raw] = []
        self._unread = bytearray()
        self._numbers = count(1)
        # Our calls, until the other end has replied.
        self._calls: dict[int, tuple[asyncio.Future[Reply], Callable[[], None] | None]] = {}
        # The other end's calls that have no reply yet, each with the function that cancels it.
        self._open: dict[int, Callable[[], object]] = {}
        # The loop holds tasks only weakly.
        self._tasks: set[asyncio.Task[Reply | None]] = set()

    async def open(self, end: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def tell(self, message: Outgoing) -> None:
        """Makes a call that gets no reply, which its negative number signals."""
        self._send(-next(self._numbers), message)

    async def call(
        self,
        message: Outgoing,
        expected: type[Expected],
        on_release: Callable[[], None] | None = None,
    ) -> Expected:
        """For a caller with a deadline. Cancelling the call cancels the other end's handler.

        `on_release` is called once that handler has ended, even if no one waits for it any more.
        """
        number, replied = next(self._numbers), self._loop.create_future()
        self._send(number, message)
        self._calls[number] = (replied, on_release)
        if self.closed.is_set():
            self._settle(number, _GONE)
        try:
            reply = await replied
        except asyncio.CancelledError:
            self._send(number, Cancel())
            raise
        if isinstance(reply, Failed):
            raise reply.error()
        if isinstance(reply, Crashed):
            raise RuntimeError(f"the other process raised {reply.summary}")
        assert isinstance(reply, expected)
        return reply

    async def ask(self, message: Outgoing, expected: type[Expected], seconds: float) -> Expected:
        try:
            async with asyncio.timeout(seconds):
                return await self.call(message, expected)
        except TimeoutError:
            late = f"a process of this server did not answer within {seconds:g} s"
            raise DeadlineError(late) from None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        for number in list(self._calls):
            self._settle(number, _GONE)
        for cancel in [*self._open.values()]:
            cancel()

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                return
            messages = self._decoder.decode(unread[_LENGTH.size : end])
            del unread[:end]
            for number, message in messages:
                self._receive(number, message)

    def _receive(self, number: int, message: Any) -> None:
        if isinstance(message, Reply):
            self._settle(number, message)
        elif not isinstance(message, Cancel):
            self._serve(number, message)
        elif number in self._open:
            self._open[number]()

    def _serve(self, number: int, message: Incoming) -> None:
        """Whatever a handler raises fails its own call, and nothing else."""
        self._open[number], respond = _nothing, partial(self._respond, number)
        try:
            cancel = self._begin(message, respond)
        except Exception as error:
            respond(error)
            return
        if cancel is None:
            self._tasks.add(task := self._loop.create_task(self._handle(message)))
            task.add_done_callback(partial(self._on_handled, number))
            self._open[number] = task.cancel
        else:
            self._open[number] = partial(self._cancel, number, cancel)

    def _cancel(self, number: int, cancel: Callable[[], None]) -> None:
        cancel()
        self._respond(number, _CANCELLED)

    def _on_handled(self, number: int, task: asyncio.Task[Reply | None]) -> None:
        self._tasks.remove(task)
        try:
            self._respond(number, _CANCELLED if task.cancelled() else task.result() or Done())
        except Exception as error:
            self._respond(number, error)

    def _respond(self, number: int, outcome: Reply | Exception) -> None:
        # An answer may have been on its way when its call was cancelled.
        if number in self._open:
            reply = _as_reply(outcome) if isinstance(outcome, Exception) else outcome
            if number > 0:
                self._send(number, reply)
            del self._open[number]

    def _settle(self, number: int, reply: Reply) -> None:
        replied, on_release = self._calls.pop(number)
        if on_release:
            on_release()
        if not replied.done():
            replied.set_result(reply)

    def _send(self, number: int, message: object) -> None:
        # Encoded now, so that a message that cannot be encoded fails no other.
        self._unsent.append(msgspec.Raw(self._encoder.encode((number, message))))
        if len(self._unsent) == 1:
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if messages and not self._transport.is_closing():
            content = self._encoder.encode(messages)
            self._transport.write(_LENGTH.pack(len(content)) + content)


def _nothing() -> None:
    pass


def _as_reply(error: Exception) -> Reply:
    if isinstance(known := shortage(error) or error, DfbnetError):
        return Failed.of(known)
    log.error("A call between the server's processes failed", exc_info=error)
    return Crashed(ascii(error))


def _from_pydantic(document: BaseModel) -> object:
    return document.model_dump(mode="json")


def _to_pydantic(kind: type[BaseModel], fields: object) -> BaseModel:
    return kind.model_validate(fields)
