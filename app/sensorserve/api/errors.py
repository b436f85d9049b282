"""The errors that a request can meet, and their status codes."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sensorserve.api.schemas import InvalidRequest, Problem
from sensorserve.errors import BusyError, NotReadyError, SensorserveError
from sensorserve.feedback.observation import ConflictError, StoreError
from sensorserve.serving.catalog import NotFoundError

Place = tuple[str | int, ...]


class UnauthorisedError(SensorserveError):
    """The API key is absent or wrong."""


class ForbiddenError(SensorserveError):
    """This client may not call a guarded route."""


class TooSlowError(SensorserveError):
    """The request ran out of time."""


class TooLargeError(SensorserveError):
    """The body is over the limit."""


class UnsupportedError(SensorserveError):
    """The body is compressed in an unknown way."""


class InvalidError(SensorserveError):
    """The body is not a valid request. `place` is the path to the fault."""

    def __init__(self, place: Place, kind: str, message: str) -> None:
        super().__init__(message)
        self.place = place
        self.kind = kind


_STATUS: dict[type[Exception], int] = {
    UnauthorisedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    TooSlowError: 408,
    ConflictError: 409,
    TooLargeError: 413,
    UnsupportedError: 415,
    InvalidError: 422,
    ClientDisconnect: 499,  # No one receives it, but the metrics count it.
    BusyError: 503,
    StoreError: 503,
    NotReadyError: 503,
}
HANDLED = tuple(_STATUS)
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}
_MEANING = {
    400: "The request is not valid",
    401: "The API key is absent or wrong",
    403: "This client may not change anything",
    404: "No such model, version, op or observation",
    408: "The request ran out of time",
    409: "The id is another observation's, or there are too many assets",
    413: "The body is over the size limit",
    415: "The Content-Encoding is not gzip or deflate",
    422: "The request is not valid",
    503: "The service is full, or a kernel or the database has failed",
}
WITH_A_BODY = (408, 413, 415, 503)


def documented(*statuses: int, shape: object = None) -> dict[int | str, dict[str, Any]]:
    return {
        status: {
            "description": _MEANING[status],
            "model": shape or (InvalidRequest if status == 422 else Problem),
        }
        for status in statuses
    }


def error_response(path: str, error: Exception) -> JSONResponse:
    detail: Any = str(error)
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    else:
        status = _STATUS[type(error)]
        headers = _HEADERS.get(status)
    if path.startswith("/v2"):
        return JSONResponse({"error": detail}, 400 if status == 422 else status, headers)
    if isinstance(error, InvalidError):
        detail = [{"loc": ["body", *error.place], "msg": detail, "type": error.kind}]
    return JSONResponse({"detail": detail}, status, headers)


def handle_errors(app: FastAPI) -> None:
    for kind in (*HANDLED, HTTPException):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> JSONResponse:
    scope = request.scope
    return error_response(scope["path"].removeprefix(scope.get("root_path", "")), error)
