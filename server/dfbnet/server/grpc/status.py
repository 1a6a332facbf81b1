"""How a call, or one request of a stream, has ended: for its client, the metrics and the log."""

import logging
from dataclasses import dataclass
from time import perf_counter

from grpc import StatusCode

from dfbnet.engines.errors import DfbnetError, shortage
from dfbnet.server.core.errors import DeadlineError
from dfbnet.server.core.service import InferenceService
from dfbnet.server.http.errors import status_of

log = logging.getLogger(__name__)

# Clients refuse large trailers.
_LONGEST_DETAILS = 1000
# Keyed by the HTTP status, which is also what the metrics count.
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    422: StatusCode.OUT_OF_RANGE,
    499: StatusCode.CANCELLED,
    503: StatusCode.UNAVAILABLE,
}


@dataclass(frozen=True, slots=True)
class Status:
    http: int
    code: StatusCode
    details: str = ""

    def note(self, service: InferenceService, method: str, started: float) -> None:
        fields = {"method": "gRPC", "path": method.rpartition("/")[2]}
        service.note_request("grpc", self.http, perf_counter() - started, fields)


OK = Status(200, StatusCode.OK)
CLIENT_GONE = Status(499, StatusCode.CANCELLED)
# Not 501, which would count against the server.
NO_METHOD = Status(404, StatusCode.UNIMPLEMENTED)


def failure(error: Exception) -> Status:
    if not isinstance(known := shortage(error) or error, DfbnetError):
        log.error("Request failed", exc_info=error)
        known = DfbnetError("an internal error; the log has it")
    http = status_of(known)
    code = _CODES.get(408 if type(known) is DeadlineError else http, StatusCode.INTERNAL)
    # A message may quote the request, whose text need not be valid Unicode.
    details = str(known)[:_LONGEST_DETAILS].encode(errors="backslashreplace").decode()
    return Status(http, code, details)
