"""Every failure, as a status and a JSON body."""

from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from dfbnet.engines.errors import (
    BackendError,
    DfbnetError,
    ImageError,
    ImageTooLargeError,
    ScoreError,
    ShortageError,
    TensorError,
    ThresholdError,
)
from dfbnet.server.core.errors import (
    BadRequestError,
    ClientGoneError,
    DeadlineError,
    OverloadedError,
    TooLargeError,
    UnauthorisedError,
    UnknownModelError,
    UploadTimeoutError,
)


class HeadersTooLargeError(DfbnetError):
    code = "headers_too_large"


_RETRY = {"Retry-After": "1"}
_STATUSES: dict[type[Exception], tuple[int, dict[str, str]]] = {
    BadRequestError: (400, {}),
    ImageError: (400, {}),
    TensorError: (400, {}),
    ThresholdError: (400, {}),
    UnauthorisedError: (401, {"WWW-Authenticate": "Bearer"}),
    UnknownModelError: (404, {}),
    UploadTimeoutError: (408, {"Connection": "close"}),
    TooLargeError: (413, {}),
    ImageTooLargeError: (413, {}),
    ScoreError: (422, {}),
    HeadersTooLargeError: (431, {}),
    # nginx's number. Only the logs and the metrics ever see it.
    ClientGoneError: (499, {}),
    BackendError: (503, {}),
    OverloadedError: (503, _RETRY),
    DeadlineError: (503, _RETRY),
    ShortageError: (503, _RETRY),
}


def route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def status_of(error: DfbnetError) -> int:
    return _STATUSES.get(type(error), (500, {}))[0]


def error_response(path: str, error: DfbnetError) -> JSONResponse:
    status, headers = _STATUSES.get(type(error), (500, {}))
    return JSONResponse(_body(path, error.to_dict()), status, headers)


def handle_errors(app: FastAPI) -> None:
    app.exception_handler(DfbnetError)(_ours)
    app.exception_handler(HTTPException)(_routing)
    app.exception_handler(Exception)(_unexpected)


def _body(path: str, problem: dict[str, str]) -> dict[str, object]:
    # A message may quote the request, whose text need not be valid Unicode.
    problem["message"] = problem["message"].encode(errors="backslashreplace").decode()
    # In the Open Inference Protocol, an error is one string.
    return {"error": problem["message"] if path.startswith("/v2/") else problem}


async def _ours(request: Request, error: DfbnetError) -> JSONResponse:
    return error_response(route_path(request.scope), error)


async def _unexpected(_: Request, error: Exception) -> JSONResponse:
    """Leaves the error to the middleware, which logs it under the request's id."""
    raise error


async def _routing(request: Request, error: HTTPException) -> JSONResponse:
    problem = {
        "code": HTTPStatus(error.status_code).name.lower(),
        "message": f"{error.detail}; /docs lists the routes",
    }
    return JSONResponse(_body(route_path(request.scope), problem), error.status_code, error.headers)
