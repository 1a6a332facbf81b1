"""The protocol over gRPC. It needs the `grpc` extra, whose messages are Triton's own."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

import grpc
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2

from dfbnet.engines.errors import DfbnetError, shortage
from dfbnet.server.core.api_key import check_key
from dfbnet.server.core.errors import ClientGoneError, DeadlineError, UnknownModelError
from dfbnet.server.core.service import InferenceService
from dfbnet.server.http.errors import UploadTimeoutError, status_of
from dfbnet.server.kserve.grpc_messages import binary_input, parse, read_request, write_reply
from dfbnet.server.kserve.inference import Inference
from dfbnet.server.kserve.messages import InputParameters
from dfbnet.server.kserve.repository import TritonRepository, server_metadata
from dfbnet.server.settings import MIB

log = logging.getLogger(__name__)

Method: TypeAlias = Callable[[Any], Awaitable[bytes]]
Question: TypeAlias = Callable[[Any], Awaitable[dict[str, Any]]]

_SERVICE = "inference.GRPCInferenceService"
_OPEN = {"ServerLive", "ServerReady"}
# By the status that HTTP would give, under which the metrics count it too.
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.OUT_OF_RANGE,
    499: grpc.StatusCode.CANCELLED,
    503: grpc.StatusCode.UNAVAILABLE,
}


@asynccontextmanager
async def serving_grpc(
    service: InferenceService, repository: TritonRepository, place: str
) -> AsyncIterator[None]:
    limits = service.settings
    largest = min(int(limits.max_body_mib * MIB), 2**31 - 1)
    server = grpc.aio.server(
        handlers=[_Servicer(service, repository).handler()],
        options=[("grpc.max_receive_message_length", largest)],
    )
    server.add_insecure_port(place)
    await server.start()

    async def stop() -> None:
        await service.closing.wait()
        await server.stop(limits.upload_timeout + limits.deadline)

    stopped = asyncio.create_task(stop())
    try:
        yield
    finally:
        service.closing.set()
        await stopped


class _Servicer:
    def __init__(self, service: InferenceService, repository: TritonRepository) -> None:
        self._service = service
        self._repository = repository
        self._key = service.settings.key_bytes

    def handler(self) -> Any:
        questions: dict[str, Question] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ModelReady": self._model_ready,
            "ServerMetadata": self._server_metadata,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelStatistics": self._statistics,
            "RepositoryIndex": self._index,
        }
        methods: dict[str, Method] = {"ModelInfer": self._infer}
        methods |= {name: partial(self._answer, name, ask) for name, ask in questions.items()}
        # On the wire a single message is a stream of one. Declared so, a call starts before its
        # message is read, and one without the key or without room costs no memory.
        handlers = {
            name: grpc.stream_unary_rpc_method_handler(partial(self._call, name, method))
            for name, method in methods.items()
        }
        return grpc.method_handlers_generic_handler(_SERVICE, handlers)

    async def _call(self, name: str, method: Method, _: object, context: Any) -> bytes:
        started, status = perf_counter(), 499
        try:
            if self._key and name not in _OPEN:
                texts = (item for item in context.invocation_metadata() if isinstance(item[1], str))
                check_key(self._key, {key.encode(): value.encode() for key, value in texts})
            reply, status = await method(context), 200
        except Exception as error:
            # No other name may hold it: in a cycle with this frame, it would keep the message.
            if not isinstance(error := shortage(error) or error, DfbnetError):
                log.exception("Request failed")
                error = DfbnetError("an internal error; the log has it")
            status, message = status_of(error), str(error)
            code = _CODES.get(408 if type(error) is DeadlineError else status)
        else:
            return reply
        finally:
            seconds = perf_counter() - started
            self._service.note_request("grpc", status, seconds, {"method": "gRPC", "path": name})
        await context.abort(code or grpc.StatusCode.INTERNAL, message)
        return b""

    async def _read(self, context: Any) -> bytes:
        patience = self._service.settings.upload_timeout
        try:
            async with asyncio.timeout(patience):
                content = await context.read()
        except TimeoutError:
            raise UploadTimeoutError(f"the message did not arrive within {patience:g} s") from None
        if content is grpc.aio.EOF:
            raise ClientGoneError("the message was cut short")
        return bytes(content)

    async def _infer(self, context: Any) -> bytes:
        service = self._service
        with service.admission.admit(0) as reservation:
            content = await self._read(context)
            reservation.grow(bytes_=len(content))
            request = parse(service_pb2.ModelInferRequest, content)
            del content
            signature = self._repository.find(request.model_name, request.model_version)
            inference = Inference(service, signature, read_request(request))
            read = partial(binary_input, request)
            binary = read() if request.raw_input_contents else await asyncio.to_thread(read)
            inference.tensor.parameters = InputParameters(binary_data_size=len(binary))
            reply, version = await inference.run(binary, reservation, write_reply)
            context.set_trailing_metadata([("x-model-version", version)])
            return reply

    async def _answer(self, name: str, question: Question, context: Any) -> bytes:
        request = parse(getattr(service_pb2, f"{name}Request"), await self._read(context))
        reply = ParseDict(await question(request), getattr(service_pb2, f"{name}Response")())
        return bytes(reply.SerializeToString())

    async def _is_healthy(self) -> bool:
        try:
            await self._service.host.check_health()
        except DfbnetError:
            return False
        return True

    async def _live(self, _: Any) -> dict[str, Any]:
        return {"live": await self._is_healthy()}

    async def _ready(self, _: Any) -> dict[str, Any]:
        return {"ready": await self._is_healthy()}

    async def _model_ready(self, request: Any) -> dict[str, Any]:
        try:
            self._repository.find(request.name, request.version)
        except UnknownModelError:
            return {"ready": False}
        return await self._ready(request)

    async def _server_metadata(self, _: Any) -> dict[str, Any]:
        return server_metadata()

    async def _model_metadata(self, request: Any) -> dict[str, Any]:
        return self._repository.find(request.name, request.version).metadata()

    async def _model_config(self, request: Any) -> dict[str, Any]:
        return {"config": self._repository.find(request.name, request.version).config()}

    async def _statistics(self, request: Any) -> dict[str, Any]:
        return await self._repository.statistics(request.name, request.version)

    async def _index(self, _: Any) -> dict[str, Any]:
        return {"models": self._repository.index()}
