"""Gives each error its status and body, in one place for every path that a request can take."""

from typing import Any, NamedTuple

import orjson
from fastapi import Request, Response
from fastapi.utils import is_body_allowed_for_status_code
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sensorserve import errors
from sensorserve.api.context import route_path
from sensorserve.codecs.codec import JSON_TYPE, HeaderLines
from sensorserve.feedback.observation import ConflictError
from sensorserve.feedback.storage.location import StoreError

_STATUS: dict[type[Exception], int] = {
    errors.UnauthorisedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.TooSlowError: 408,
    ConflictError: 409,
    errors.TooLargeError: 413,
    errors.UnsupportedError: 415,
    errors.InvalidError: 422,
    ClientDisconnect: 499,  # No one receives it, but the metrics count it.
    errors.BusyError: 503,
    errors.NotReadyError: 503,
    MemoryError: 503,
    StoreError: 503,
}
# Anything else is a fault of ours, and gets 500.
EXPECTED: tuple[type[Exception], ...] = (*_STATUS, HTTPException)
CLOSE = b"connection", b"close"
_HEADERS: dict[int, HeaderLines] = {
    401: ((b"www-authenticate", b"Bearer"),),
    408: (CLOSE,),
    503: ((b"retry-after", b"1"),),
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


class Problem(BaseModel):
    detail: str


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class InvalidRequest(BaseModel):
    detail: list[Fault]


class Error(BaseModel):
    """The Open Inference Protocol's shape of an error."""

    error: str


class Reply(NamedTuple):
    """A whole answer, which any transport can send."""

    status: int
    headers: HeaderLines
    body: bytes

    def as_response(self) -> Response:
        response = Response(self.body, self.status)
        response.raw_headers += self.headers
        return response


def documented(*statuses: int, shape: object = None) -> dict[int | str, dict[str, Any]]:
    """Returns a route's `responses` for these errors."""
    return {
        status: {
            "description": _MEANING[status],
            "model": shape or (InvalidRequest if status == 422 else Problem),
        }
        for status in statuses
    }


def error_reply(path: str, error: Exception) -> Reply:
    detail: Any = str(error)
    status = next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), 500)
    headers = _HEADERS.get(status, ())
    if isinstance(error, HTTPException):
        status, detail, own = error.status_code, error.detail, (error.headers or {}).items()
        headers = tuple((name.lower().encode(), value.encode("latin-1")) for name, value in own)
    elif isinstance(error, MemoryError):
        detail = "There is no memory for this request. Try again, with fewer rows."
    elif status == 500:
        detail = "The service has a fault. Its log has the cause, under this request's id."
    if path == "/v2" or path.startswith("/v2/"):
        status, document = 400 if status == 422 else status, {"error": detail}
    elif isinstance(error, errors.InvalidError):
        document = {"detail": [{"loc": ["body", *error.place], "msg": detail, "type": error.kind}]}
    else:
        document = {"detail": detail}
    body = orjson.dumps(document) if is_body_allowed_for_status_code(status) else b""
    return Reply(status, headers + JSON_TYPE, body)


async def handle_error(request: Request, error: Exception) -> Response:
    return error_reply(route_path(request.scope), error).as_response()
