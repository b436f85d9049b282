"""Maps each exception to its HTTP status and body, for the router and the fast path alike."""

from typing import Any, NamedTuple

import orjson
from fastapi import Request, Response
from fastapi.utils import is_body_allowed_for_status_code
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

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
    ClientDisconnect: 499,  # No client receives it, but the metrics count it.
    errors.BusyError: 503,
    errors.NotReadyError: 503,
    MemoryError: 503,
    StoreError: 503,
}
EXPECTED_ERRORS: tuple[type[Exception], ...] = (*_STATUS, HTTPException)  # Others are bugs: 500.
CONNECTION_CLOSE = b"connection", b"close"
_HEADERS: dict[int, HeaderLines] = {
    401: ((b"www-authenticate", b"Bearer"),),
    408: (CONNECTION_CLOSE,),
    503: ((b"retry-after", b"1"),),
}
_DESCRIPTIONS = {
    400: "The request is not valid",
    401: "The API key is absent or wrong",
    403: "This client may not change anything",
    404: "No such model, version, op or observation",
    408: "The request ran out of time",
    409: "Another observation has that id, or there are too many assets",
    413: "The body is over the size limit",
    415: "The Content-Encoding is not gzip or deflate",
    422: "The request is not valid",
    503: "The service is full, the model is loading, or a kernel or the database has failed",
}
BODY_ERRORS = (408, 413, 415, 503)  # The errors of any route that reads a body.


class Problem(BaseModel):
    """An error. `detail` gives its cause."""

    detail: str


class FieldError(BaseModel):
    """What is wrong with a request. `loc` holds the keys and indices that lead to the value."""

    loc: list[str | int]
    msg: str
    type: str


class InvalidRequest(BaseModel):
    """A validation error."""

    detail: list[FieldError]


class Error(BaseModel):
    """An error, as the Open Inference Protocol writes it."""

    error: str


class Reply(NamedTuple):
    """A complete HTTP response, which can be sent with or without ASGI."""

    status: int
    headers: HeaderLines
    body: bytes

    def as_response(self) -> Response:
        """Converts it to a Starlette response."""
        response = Response(self.body, self.status)
        response.raw_headers += self.headers
        return response


def error_responses(*statuses: int, schema: object = None) -> dict[int | str, dict[str, Any]]:
    """Returns the `responses` argument that documents these error statuses on a route."""
    schemas = {code: schema or (InvalidRequest if code == 422 else Problem) for code in statuses}
    return {code: {"description": _DESCRIPTIONS[code], "model": schemas[code]} for code in statuses}


def error_reply(path: str, error: Exception) -> Reply:
    """Returns the response to an exception, in the format of the protocol that `path` is in."""
    detail: Any = str(error)
    status = next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), 500)
    headers = _HEADERS.get(status, ())
    if isinstance(error, HTTPException):
        status, detail, extra = error.status_code, error.detail, (error.headers or {}).items()
        headers = tuple((name.lower().encode(), value.encode("latin-1")) for name, value in extra)
    elif isinstance(error, MemoryError):
        detail = "There is no memory for this request. Try again, with fewer rows."
    elif status == 500:
        detail = "Internal error. The service's log has the cause, under this request's id."
    if path == "/v2" or path.startswith("/v2/"):
        status, document = 400 if status == 422 else status, {"error": detail}
    elif isinstance(error, errors.InvalidError):
        document = {"detail": [{"loc": ["body", *error.place], "msg": detail, "type": error.kind}]}
    else:
        document = {"detail": detail}
    body = orjson.dumps(document) if is_body_allowed_for_status_code(status) else b""
    return Reply(status, headers + JSON_TYPE, body)


def error_response(scope: Scope, error: Exception) -> Response:
    """Returns `error_reply` as a response for this ASGI request."""
    return error_reply(route_path(scope), error).as_response()


async def handle_error(request: Request, error: Exception) -> Response:
    """Handles every exception that a route raises."""
    return error_response(request.scope, error)
