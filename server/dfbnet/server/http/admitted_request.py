"""Joins an HTTP request to the service: its space in the queue, its body, and its client."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from typing import Self

from fastapi import Request, Response

from dfbnet.engines.runtime.thresholds import ThresholdsLike
from dfbnet.server.core.errors import ClientGoneError, TooLargeError, UploadTimeoutError
from dfbnet.server.core.inputs import Image
from dfbnet.server.core.service import InferenceResult, InferenceService
from dfbnet.server.settings import MIB

# In the scope of every request.
SERVICE = "dfbnet.service"
# True in the scope of a request whose whole body is in. Reading that body needs no timer.
BODY_ARRIVED = "dfbnet.body_arrived"
# About what a number or a ranked class takes while it is made into JSON, or parsed from it.
JSON_VALUE_BYTES = 64
_TIMING = b"upload;dur=%.3f, decode;dur=%.3f, inference;dur=%.3f"


def service_of(request: Request) -> InferenceService:
    service: InferenceService = request.scope[SERVICE]
    return service


class ResultResponse(Response):
    """Builds its headers as bytes, which is cheaper than Starlette's encoding of them."""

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
    """Admission comes first, before the body is read. Leaving the block frees the queue space."""

    def __init__(self, request: Request) -> None:
        self.request = request
        # Of a repeated header, the first counts.
        self.headers: dict[bytes, bytes] = dict(reversed(request.scope["headers"]))
        self._service = service_of(request)
        self.limits = self._service.settings
        declared = int(self.headers.get(b"content-length", 0))
        self._check_size(declared)
        self.reservation = self._service.admission.admit(declared)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reservation.release()

    async def body(self) -> bytes:
        chunks: list[bytes] = []
        await self.read(chunks.append)
        return b"".join(chunks)

    async def read(self, on_chunk: Callable[[bytes], object]) -> None:
        """Passes the body on as it arrives, within the limits on its size and its time."""
        seconds, size, has_more = self.limits.upload_timeout, 0, True
        has_arrived = self.request.scope.get(BODY_ARRIVED)
        try:
            async with nullcontext() if has_arrived else asyncio.timeout(seconds):
                while has_more:
                    message = await self.request.receive()
                    if message["type"] == "http.disconnect":
                        raise ClientGoneError("the upload was cut short")
                    chunk, has_more = message.get("body", b""), message.get("more_body", False)
                    self.hold(size := size + len(chunk))
                    on_chunk(chunk)
        except TimeoutError:
            raise UploadTimeoutError(f"the body did not arrive within {seconds:g} s") from None

    def hold(self, size: int) -> None:
        """Counts the body at this size, which a chunked or compressed body does not declare."""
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
        """The whole body must have been read: the only message left is then a disconnect."""
        return bool((await self.request.receive())["type"] == "http.disconnect")

    def _check_size(self, size: int) -> None:
        if size > (limit := self.limits.max_body_mib) * MIB:
            raise TooLargeError(f"the body is over {limit:g} MiB; send smaller images")
