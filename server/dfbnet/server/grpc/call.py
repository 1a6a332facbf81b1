"""One call, as its handler sees it: messages in and out, within the server's limits."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.admission import Reservation
from dfbnet.server.core.errors import (
    BadRequestError,
    ClientGoneError,
    OverloadedError,
    TooLargeError,
    UploadTimeoutError,
)
from dfbnet.server.core.service import InferenceService
from dfbnet.server.grpc.heap import HeapTrimmer
from dfbnet.server.grpc.replies import UnreadReplies, footprint
from dfbnet.server.grpc.uploads import StreamUploads, Upload, UploadSlots

# For a message with no images. These are outside the queue, so a full one fails no health check.
_SMALL_BYTES = 4 * 1024


@dataclass(frozen=True)
class Method:
    # Returns the reply, unless it writes a stream of them.
    handle: Callable[["Call"], Awaitable[bytes | None]]
    needs_key: bool = True
    takes_images: bool = False
    reads_stream: bool = False
    writes_stream: bool = False


@dataclass(slots=True)
class Message:
    content: bytes
    # Whoever reads the message releases it.
    reservation: Reservation

    def parse(self, kind: Any) -> Any:
        """Works once, since it frees the bytes."""
        content, self.content = self.content, b""
        try:
            return kind.FromString(content)
        except DecodeError as error:
            raise BadRequestError(f"the message is not a {kind.__name__}") from error


class Call:
    def __init__(
        self,
        context: Any,
        method: Method,
        service: InferenceService,
        uploads: UploadSlots | StreamUploads,
        replies: UnreadReplies,
        heap: HeapTrimmer,
    ) -> None:
        self.context = context
        self._method, self._service = method, service
        self._uploads, self._replies, self._heap = uploads, replies, heap
        self._peer: str = context.peer()
        self._timeout = service.settings.upload_timeout
        self.unread_bytes = 0
        self._upload: Upload | None = None
        self.when_ended(lambda: replies.release(self._peer, self.unread_bytes))

    def when_ended(self, callback: Callable[[], None]) -> None:
        """grpcio's task outlives the handler, until the client has taken the last reply."""
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: callback())

    async def read(self) -> Message:
        """A unary call's message, within `--upload-timeout`."""
        if not (message := await self._receive()):
            raise BadRequestError("the call ended before a whole message had come")
        return message

    async def read_next(self) -> Message | None:
        """A stream's next message, however long that takes. None at the end of the stream."""
        if self._service.closing.is_set():
            raise OverloadedError("the server is stopping; open a new stream")
        return await self._receive()

    async def read_all(self, kind: Any) -> AsyncIterator[Any]:
        while message := await self.read_next():
            yield message.parse(kind)

    def hold(self, reply: bytes) -> None:
        """Counts a reply until it has been read. Raises if the client has left too much unread."""
        self._replies.hold(self._peer, footprint(reply))
        self.unread_bytes += footprint(reply)

    async def write(self, reply: bytes, after: Awaitable[None] | None = None) -> None:
        """Adds to a stream, once `after` is done. A failure also ends the wait for a message."""
        try:
            try:
                self.hold(reply)
            finally:
                if after:
                    await after
            await self._send(reply)
        except DfbnetError as error:
            if self._upload:
                self._upload.interrupt(error.bare())
            raise
        self._replies.release(self._peer, footprint(reply))
        self.unread_bytes -= footprint(reply)

    async def _send(self, reply: bytes) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self.context.write(reply)
        except TimeoutError:
            raise UploadTimeoutError(f"a reply was not read within {self._timeout:g} s") from None
        except grpc.aio.BaseError:
            raise ClientGoneError("the client left before its answer") from None

    async def _receive(self) -> Message | None:
        started, self._upload = perf_counter(), Upload(self._peer, self.context.read)
        with self._uploads.queued(self._upload):
            content = await self._upload.outcome
        # Or this would keep the message's bytes.
        self._upload = None
        if isinstance(content, Exception):
            raise content
        if not isinstance(content, bytes):
            return None
        self._heap.note_received(len(content))
        reservation = Reservation(self._service.admission)
        reservation.since = started
        if self._method.takes_images:
            reservation.grow(bytes_=len(content))
        elif len(content) > _SMALL_BYTES:
            raise TooLargeError(f"a message with no images may have {_SMALL_BYTES} bytes")
        return Message(content, reservation)
