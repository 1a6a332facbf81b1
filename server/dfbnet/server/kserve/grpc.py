"""The protocol over gRPC. It needs the `grpc` extra, whose messages are Triton's own."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2

from dfbnet.server.core.errors import UnknownModelError
from dfbnet.server.core.service import InferenceService
from dfbnet.server.grpc.call import Call, Method
from dfbnet.server.grpc.health import HealthService
from dfbnet.server.grpc.reflection import with_reflection
from dfbnet.server.kserve.grpc_inference import GrpcInference
from dfbnet.server.kserve.repository import TritonRepository, server_metadata

# A method with no images: from its request to the fields of its reply.
Query: TypeAlias = Callable[[Any], Awaitable[dict[str, Any]]]

_SERVICE = "inference.GRPCInferenceService"
_NEED_NO_KEY = {"ServerLive", "ServerReady"}


class Servicer:
    def __init__(self, service: InferenceService, repository: TritonRepository) -> None:
        self._service = service
        self._repository = repository

    def methods(self) -> dict[str, Method]:
        """Keyed by path, with those of the health and reflection services."""
        queries: dict[str, Query] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ModelReady": self._model_ready,
            "ServerMetadata": self._server_metadata,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelStatistics": self._statistics,
            "RepositoryIndex": self._index,
        }
        methods = {
            name: Method(partial(self._answer, name, query), needs_key=name not in _NEED_NO_KEY)
            for name, query in queries.items()
        }
        inference = GrpcInference(self._service, self._repository)
        methods["ModelInfer"] = Method(inference.unary, takes_images=True)
        methods["ModelStreamInfer"] = Method(
            inference.stream, takes_images=True, reads_stream=True, writes_stream=True
        )
        by_path = {f"/{_SERVICE}/{name}": method for name, method in methods.items()}
        health = HealthService(
            self._service, lambda name: name == _SERVICE or self._has_model(name)
        )
        return with_reflection(by_path | health.methods())

    async def _answer(self, name: str, query: Query, call: Call) -> bytes:
        request = (await call.read()).parse(getattr(service_pb2, f"{name}Request"))
        reply = ParseDict(await query(request), getattr(service_pb2, f"{name}Response")())
        return bytes(reply.SerializeToString())

    def _has_model(self, name: str, version: str = "") -> bool:
        try:
            self._repository.find(name, version)
        except UnknownModelError:
            return False
        return True

    async def _live(self, _: Any) -> dict[str, Any]:
        return {"live": await self._service.is_healthy()}

    async def _ready(self, _: Any) -> dict[str, Any]:
        return {"ready": await self._service.is_healthy()}

    async def _model_ready(self, request: Any) -> dict[str, Any]:
        is_known = self._has_model(request.name, request.version)
        return {"ready": is_known and await self._service.is_healthy()}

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
