"""Joins an HTTP request to the service: its room in the queue, its body, and its client."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Sequence
from time import perf_counter
from typing import Self

from fastapi import Request, Response
from starlette.types import Message

from dfbnet.engines.runtime.thresholds import ThresholdsLike
from dfbnet.server.core.errors import ClientGoneError, TooLargeError
from dfbnet.server.core.inputs import Image
from dfbnet.server.core.service import InferenceResult, InferenceService
from dfbnet.server.http.errors import UploadTimeoutError
from dfbnet.server.settings import MIB

# In the scope of every request.
SERVICE = "dfbnet.service"
# In the scope of a request whose whole body is in. Reading that needs no timer.
ARRIVED = "dfbnet.arrived"
# About what a number or a ranked class takes while it is made into JSON, or parsed from it.
JSON_VALUE_BYTES = 64
_TIMING = b"upload;dur=%.3f, decode;dur=%.3f, inference;dur=%.3f"


def service_of(request: Request) -> InferenceService:
    service: InferenceService = request.scope[SERVICE]
    return service


class ResultResponse(Response):
    """With its headers already in bytes: Starlette's way to them is a cost that shows."""

    def __init__(
        self, body: bytes, result: InferenceResult, kind: bytes = b"application/json"
    ) -> None:
        self.status_code, self.body, self.background = 200, body, None
        upload, decode, inference = result.seconds.values()
        self.raw_headers = [
            (b"server-timing", _TIMING % (upload * 1000, decode * 1000, inference * 1000)),
            (b"x-model-version", result.version.encode()),
            (b"content-length", b"%d" % len(body)),
            (b"content-type", kind),
        ]


class AdmittedRequest:
    """Admitted as it is made, before any of the body is read. Leaving it gives its room back."""

    def __init__(self, request: Request) -> None:
        self.request = request
        # Of a repeated header, the first counts.
        self.headers: dict[bytes, bytes] = dict(reversed(request.scope["headers"]))
        self._service = service_of(request)
        self._receive = request.receive
        self.limits = self._service.settings
        self._received = 0
        self._more = True
        declared = int(self.headers.get(b"content-length", 0))
        self._check_size(declared)
        self.reservation = self._service.admission.admit(declared)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reservation.release()

    async def body(self) -> bytes:
        # Not through `chunks`: the loop keeps track of every generator, at a cost that shows.
        parts = []
        while self._more:
            parts.append(await self._next_chunk())
        return b"".join(parts)

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        while self._more:
            yield await self._next_chunk()

    def hold(self, size: int) -> None:
        """Counts the body at this size. One that is chunked or compressed did not declare it."""
        self._check_size(size)
        self.reservation.grow(bytes_=size)

    def classify(
        self,
        images: Sequence[Image],
        model: str | None,
        thresholds: ThresholdsLike,
        trial: bool = False,
    ) -> Awaitable[InferenceResult]:
        return self._service.classify(
            images,
            self.reservation,
            model=model,
            thresholds=thresholds,
            trial=trial,
            caller_left=self.disconnects,
        )

    async def disconnects(self) -> bool:
        """The whole body must have been read: all that can come then is the client's leaving."""
        return bool((await self._receive())["type"] == "http.disconnect")

    def _check_size(self, size: int) -> None:
        if size > (limit := self.limits.max_body_mib) * MIB:
            raise TooLargeError(f"the body is over {limit:g} MiB; send smaller images")

    async def _next_chunk(self) -> bytes:
        arrived = ARRIVED in self.request.scope
        message = await (self._receive() if arrived else self._receive_in_time())
        if message["type"] == "http.disconnect":
            raise ClientGoneError("the upload was cut short")
        chunk: bytes = message.get("body", b"")
        self._more = message.get("more_body", False)
        self._received += len(chunk)
        self.hold(self._received)
        return chunk

    async def _receive_in_time(self) -> Message:
        waited = perf_counter() - self.reservation.since
        try:
            async with asyncio.timeout(self.limits.upload_timeout - waited):
                return await self._receive()
        except TimeoutError:
            raise UploadTimeoutError(
                f"the body did not arrive within {self.limits.upload_timeout:g} s"
            ) from None
