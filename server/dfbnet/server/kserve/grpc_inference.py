"""Inference over gRPC: one request per call, or a stream of them."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Any

from tritonclient.grpc import service_pb2

from dfbnet.engines.errors import DfbnetError
from dfbnet.server.core.admission import Reservation
from dfbnet.server.core.service import InferenceService
from dfbnet.server.grpc.call import Call, Message
from dfbnet.server.grpc.status import OK, failure
from dfbnet.server.kserve.grpc_messages import binary_input, read_request, write_reply
from dfbnet.server.kserve.inference import Inference
from dfbnet.server.kserve.messages import InputParameters
from dfbnet.server.kserve.repository import TritonRepository
from dfbnet.server.settings import MIB

_VERSION = "x-model-version"
# A stream is read no further while it has this many images under way, or this share of the queue.
_STREAM_IMAGES, _STREAM_SHARE = 64, 1 / 4
# Nor while its client has this much left to read.
_STREAM_UNREAD_BYTES = MIB
_MOST_READING_AHEAD = 8
# A UINT8 in a typed list is one byte on the wire, and this many while it is parsed and converted.
_TYPED_VALUE_BYTES = 12


@dataclass(frozen=True, slots=True)
class _StreamRequest:
    reservation: Reservation
    replied: asyncio.Task[None]


class GrpcInference:
    def __init__(self, service: InferenceService, repository: TritonRepository) -> None:
        self._service = service
        self._repository = repository
        self._stream_images = min(_STREAM_IMAGES, _STREAM_SHARE * service.settings.max_queue)
        self._stream_bytes = _STREAM_SHARE * service.settings.max_queue_mib * MIB
        # The streams that wait for a message while they still owe a reply.
        self._reading_ahead = set[Call]()

    async def unary(self, call: Call) -> bytes:
        message, reply = await call.read(), service_pb2.ModelInferResponse()
        with message.reservation:
            version = await self._infer(message, reply)
        call.context.set_trailing_metadata([(_VERSION, version)])
        return bytes(reply.SerializeToString())

    async def stream(self, call: Call) -> None:
        """Requests run concurrently, so that they share batches, and are answered in order."""
        pending = deque[_StreamRequest]()
        call.when_ended(lambda: self._reading_ahead.discard(call))
        try:
            try:
                await self._read_stream(call, pending)
            except DfbnetError:
                await _all_replied(pending)
                raise
            await _all_replied(pending)
        finally:
            for request in pending:
                request.replied.cancel()

    async def _read_stream(self, call: Call, pending: deque[_StreamRequest]) -> None:
        while message := await self._read_next(call, pending):
            size = message.reservation.bytes
            pending.append(self._start(call, message, pending))
            # The request counts its images once it has begun.
            await asyncio.sleep(0)
            # The next message's size is unknown, and is taken to be the same.
            while pending and (pending[0].replied.done() or self._is_full(call, pending, size)):
                await pending.popleft().replied

    async def _read_next(self, call: Call, pending: deque[_StreamRequest]) -> Message | None:
        """Only a few streams may read ahead of their replies.

        grpcio cannot end a stream whose reply is never read, so a message that the client leaves
        unfinished there stays in memory until the client disconnects.
        """
        if len(self._reading_ahead) >= _MOST_READING_AHEAD:
            await _all_replied(pending)
        elif pending:
            self._reading_ahead.add(call)
        message = await call.read_next()
        self._reading_ahead.discard(call)
        return message

    def _is_full(self, call: Call, pending: deque[_StreamRequest], next_size: int) -> bool:
        return (
            call.unread_bytes > _STREAM_UNREAD_BYTES
            or sum(item.reservation.images or 1 for item in pending) >= self._stream_images
            or sum(item.reservation.bytes for item in pending) + next_size > self._stream_bytes
        )

    def _start(
        self, call: Call, message: Message, pending: deque[_StreamRequest]
    ) -> _StreamRequest:
        earlier = pending[-1].replied if pending else None

        async def reply() -> None:
            await call.write(await self._stream_reply(message), after=earlier)
            if pending and pending[-1].replied is asyncio.current_task():
                self._reading_ahead.discard(call)

        replied = asyncio.create_task(reply())
        # A task that is cancelled before it starts runs none of its code.
        replied.add_done_callback(lambda _: message.reservation.release())
        return _StreamRequest(message.reservation, replied)

    async def _stream_reply(self, message: Message) -> bytes:
        """As in Triton, a request that fails gets an error, and the stream goes on."""
        reply, status = service_pb2.ModelStreamInferResponse(), OK
        parameters = reply.infer_response.parameters
        parameters["triton_final_response"].bool_param = True
        try:
            with message.reservation:
                version = await self._infer(message, reply.infer_response)
            parameters[_VERSION].string_param = version
        except Exception as error:
            status = failure(error)
            reply.error_message = status.details
        status.note(self._service, "ModelStreamInfer", message.reservation.since)
        return bytes(reply.SerializeToString())

    async def _infer(self, message: Message, reply: Any) -> str:
        """Fills in the reply, and returns the version of the model that answered."""
        service, reservation = self._service, message.reservation
        request = message.parse(service_pb2.ModelInferRequest)
        reply.id = request.id
        service.admission.admit(0, reservation)
        signature = self._repository.find(request.model_name, request.model_version)
        inference = Inference(service, signature, read_request(request))
        if request.raw_input_contents:
            binary = binary_input(request)
        else:
            reservation.hold_more(
                _TYPED_VALUE_BYTES * len(request.inputs[0].contents.uint_contents)
            )
            binary = await asyncio.to_thread(binary_input, request)
        inference.tensor.parameters = InputParameters(binary_data_size=len(binary))
        running = inference.run(binary, reservation, write_reply)
        # The queue counts one copy of the images.
        del request, binary
        answer, version = await running
        reply.MergeFrom(answer)
        return version


async def _all_replied(pending: deque[_StreamRequest]) -> None:
    if pending:
        await pending[-1].replied
