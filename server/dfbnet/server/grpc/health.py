"""The standard health service, which Kubernetes and load balancers call. It needs no key.

grpcio's own servicer writes to a watcher while it holds a lock, so one that does not read would
freeze the status for all. Its watches also never end, and would hold up a shutdown.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from dfbnet.server.core.errors import UnknownModelError
from dfbnet.server.core.service import InferenceService
from dfbnet.server.grpc.call import Call, Method

_SERVICE = "grpc.health.v1.Health"
_WATCH_SECONDS = 1


class HealthService:
    def __init__(self, service: InferenceService, has_service: Callable[[str], bool]) -> None:
        self._service = service
        self._has_service = has_service

    def methods(self) -> dict[str, Method]:
        return {
            f"/{_SERVICE}/Check": Method(self._check, needs_key=False),
            f"/{_SERVICE}/Watch": Method(self._watch, needs_key=False, writes_stream=True),
        }

    async def _check(self, call: Call) -> bytes:
        name = (await call.read()).parse(HealthCheckRequest).service
        if (status := await self._status(name)) == HealthCheckResponse.SERVICE_UNKNOWN:
            raise UnknownModelError(f"there is no service or model {name[:80]!r}")
        return bytes(HealthCheckResponse(status=status).SerializeToString())

    async def _watch(self, call: Call) -> None:
        name = (await call.read()).parse(HealthCheckRequest).service
        closing, last_sent = self._service.closing, None
        while True:
            is_last = closing.is_set()
            if (status := await self._status(name)) != last_sent:
                await call.write(HealthCheckResponse(status=status).SerializeToString())
                last_sent = status
            if is_last:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS):
                    await closing.wait()

    async def _status(self, name: str) -> int:
        if name not in ("", _SERVICE) and not self._has_service(name):
            return int(HealthCheckResponse.SERVICE_UNKNOWN)
        is_serving = not self._service.closing.is_set() and await self._service.is_healthy()
        return int(HealthCheckResponse.SERVING if is_serving else HealthCheckResponse.NOT_SERVING)
