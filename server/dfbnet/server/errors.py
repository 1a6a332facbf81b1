"""Every failure, as a status and `{"error": {"code", "message"}}`."""

from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dfbnet.engines.errors import (
    BackendError,
    DfbnetError,
    ImageError,
    ImageTooLargeError,
    ScoreError,
    ThresholdError,
)


class BadRequestError(DfbnetError):
    code = "bad_request"


class UnknownModelError(DfbnetError):
    code = "unknown_model"


class TooLargeError(DfbnetError):
    code = "too_large"


_STATUSES: dict[type[Exception], HTTPStatus] = {
    BadRequestError: HTTPStatus.BAD_REQUEST,
    ImageError: HTTPStatus.BAD_REQUEST,
    ThresholdError: HTTPStatus.BAD_REQUEST,
    UnknownModelError: HTTPStatus.NOT_FOUND,
    TooLargeError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    ImageTooLargeError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    ScoreError: HTTPStatus.UNPROCESSABLE_ENTITY,
    BackendError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def handle_errors(app: FastAPI) -> None:
    app.exception_handler(DfbnetError)(_ours)
    app.exception_handler(HTTPException)(_routing)
    app.exception_handler(ClientDisconnect)(_disconnected)


async def _ours(_: Request, error: DfbnetError) -> JSONResponse:
    status = _STATUSES.get(type(error), HTTPStatus.INTERNAL_SERVER_ERROR)
    return JSONResponse({"error": error.to_dict()}, status)


async def _routing(_: Request, error: HTTPException) -> JSONResponse:
    body = {
        "code": HTTPStatus(error.status_code).name.lower(),
        "message": f"{error.detail}; /docs lists the routes",
    }
    return JSONResponse({"error": body}, error.status_code, error.headers)


async def _disconnected(request: Request, _: ClientDisconnect) -> JSONResponse:
    return await _ours(request, BadRequestError("the upload was cut short"))
