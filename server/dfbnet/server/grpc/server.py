"""Runs grpcio's server, and admits each call: the API key, the limits, and its status."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any

import grpc

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.api_key import check_key
from dfbnet.server.core.errors import OverloadedError, UnauthorisedError
from dfbnet.server.core.service import InferenceService
from dfbnet.server.grpc.call import Call, Method
from dfbnet.server.grpc.heap import HeapTrimmer
from dfbnet.server.grpc.replies import UnreadReplies
from dfbnet.server.grpc.status import CLIENT_GONE, NO_METHOD, OK, failure
from dfbnet.server.grpc.uploads import StreamUploads, UploadSlots
from dfbnet.server.listening import grpc_target
from dfbnet.server.settings import MIB, Address, Limits

# On one connection. A client keeps further calls waiting on its own side.
_MOST_STREAMS = 256
_METADATA_BYTES = 16 * 1024
# What a client may send on a call that is not being read.
_WINDOW_BYTES = 64 * 1024
# Up to this many workers divide one budget of memory. Smaller shares would be of no use.
_MOST_SHARES = 4
_LEAST_SLOTS = 2
# Else a process's ordinary growth would end its idle streams.
_LEAST_GROWTH_BYTES = 256 * MIB
# A message with no images comes with its headers.
_SMALL_TURN_SECONDS = 0.5


def _options(limits: Limits, address: Address) -> list[tuple[str, int]]:
    options = {
        # Checked against the declared length, and again while a message is decompressed.
        "grpc.max_receive_message_length": limits.max_body_mib * MIB,
        "grpc.max_metadata_size": _METADATA_BYTES,
        "grpc.absolute_max_metadata_size": _METADATA_BYTES,
        "grpc.max_concurrent_streams": min(_MOST_STREAMS, limits.max_calls),
        "grpc.max_allowed_incoming_connections": limits.max_connections,
        # Probing would widen the window of every call to megabytes.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": _WINDOW_BYTES,
        "grpc.server_handshake_timeout_ms": limits.upload_timeout * 1000,
        "grpc.max_connection_idle_ms": address.keep_alive * 1000,
        # Else a client that has vanished would keep an idle stream for hours.
        "grpc.keepalive_time_ms": address.keep_alive * 1000,
        # No limit on a client's pings.
        "grpc.http2.max_ping_strikes": 0,
        # On by default, which would let a second server join this port in silence.
        "grpc.so_reuseport": (address.workers or 1) > 1,
    }
    return [(name, int(min(value, 2**31 - 1))) for name, value in options.items()]


class GrpcServer:
    def __init__(
        self, service: InferenceService, methods: Mapping[str, Method], address: Address
    ) -> None:
        """`methods` are keyed by path."""
        self._service, self._methods, self._address = service, methods, address
        self._limits = limits = service.settings
        self._key = limits.key_bytes
        # By path, so that calls which need no key cannot crowd out inference.
        self._open_calls = {path: set[object]() for path in methods}
        queue_bytes = limits.max_queue_mib * MIB
        budget = queue_bytes / min(address.workers or 1, _MOST_SHARES)
        slots = max(int(budget / 2 / (limits.max_body_mib * MIB)), _LEAST_SLOTS)
        # Likewise, messages with and without images have separate slots and reply budgets.
        timeout = limits.upload_timeout
        self._image_slots = UploadSlots(slots, timeout / 10, timeout, self._backlog)
        self._small_slots = UploadSlots(_LEAST_SLOTS, _SMALL_TURN_SECONDS, timeout)
        self._image_replies = UnreadReplies(budget / 2)
        self._small_replies = UnreadReplies(budget / 16)
        growth = max(queue_bytes / 2, _LEAST_GROWTH_BYTES)
        self._streams = StreamUploads(growth, self._accounted_bytes)
        self._heap = HeapTrimmer()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        server = grpc.aio.server(handlers=[self], options=_options(self._limits, self._address))
        try:
            server.add_insecure_port(target := grpc_target(self._address))
        except RuntimeError as error:
            raise DfbnetError(f"cannot serve gRPC on {target}; is it already in use?") from error
        await server.start()
        stopped = asyncio.create_task(self._stop_with_the_service(server))
        try:
            yield
        finally:
            self._service.closing.set()
            await stopped

    def service(self, details: Any) -> Any:
        """grpcio's hook for finding a call's handler."""
        if not (method := self._methods.get(path := details.method)):
            NO_METHOD.note(self._service, path[:200], perf_counter())
            return None
        # On the wire, one message is a stream of one. Declared so, it is not read until we ask.
        if method.writes_stream:
            return grpc.stream_stream_rpc_method_handler(partial(self._serve, path))
        return grpc.stream_unary_rpc_method_handler(partial(self._serve, path))

    def _backlog(self) -> float:
        return self._service.admission.queue.own_bytes / (self._limits.max_body_mib * MIB)

    def _accounted_bytes(self) -> float:
        arriving = self._image_slots.in_use * self._limits.max_body_mib * MIB
        return arriving + self._service.admission.queue.own_bytes

    async def _stop_with_the_service(self, server: Any) -> None:
        await self._service.closing.wait()
        self._streams.interrupt("the server is stopping")
        await server.stop(self._limits.upload_timeout + self._limits.deadline)

    async def _serve(self, path: str, _: object, context: Any) -> bytes | None:
        method, started, status = self._methods[path], perf_counter(), CLIENT_GONE
        try:
            try:
                self._admit(path, context)
                self._open_calls[path].add(context)
                reply = await self._handle(method, context)
                status = OK
                return reply
            except Exception as error:
                status = failure(error)
                # A stream's tasks would be in a cycle with it, and keep their replies.
                error.__traceback__ = None
            finally:
                # The requests of a stream are counted one by one.
                if status is not OK or not (method.takes_images and method.reads_stream):
                    status.note(self._service, path, started)
            # It fails if the call has already ended. Behind a reply that is never read, it waits
            # for as long as the client stays.
            with suppress(grpc.aio.InternalError):
                await context.abort(status.code, status.details)
        finally:
            self._open_calls[path].discard(context)
        return None

    def _admit(self, path: str, context: Any) -> None:
        # grpcio takes 0.0.0.0 to include IPv6, which a firewall for IPv4 would leave open.
        if ":" not in self._address.host and context.peer().startswith("ipv6"):
            raise UnauthorisedError("this server takes only IPv4; `--host ::` takes both")
        if self._key and self._methods[path].needs_key:
            texts = (item for item in context.invocation_metadata() if isinstance(item[1], str))
            check_key(self._key, {name.encode(): text.encode() for name, text in texts})
        if len(self._open_calls[path]) >= self._limits.max_calls:
            raise OverloadedError("there are too many calls; try again shortly")

    async def _handle(self, method: Method, context: Any) -> bytes | None:
        slots = self._image_slots if method.takes_images else self._small_slots
        replies = self._image_replies if method.takes_images else self._small_replies
        uploads = self._streams if method.reads_stream else slots
        call = Call(context, method, self._service, uploads, replies, self._heap)
        if method.writes_stream:
            # Else an abort would send it again, after a first write that timed out.
            with suppress(grpc.aio.InternalError):
                await context.send_initial_metadata(())
        if (reply := await method.handle(call)) is not None:
            call.hold(reply)
        return reply
