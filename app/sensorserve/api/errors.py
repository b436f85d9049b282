"""The errors that a request can meet, and their status codes."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from sensorserve.api.schemas import InvalidRequest, Problem
from sensorserve.errors import SensorserveError
from sensorserve.serving.catalog import NotFoundError
from sensorserve.serving.service import NotReadyError

Place = tuple[str | int, ...]


class TooLargeError(SensorserveError):
    """The body is over the limit."""


class InvalidError(SensorserveError):
    """The body is not a valid request. `place` is the path to the fault."""

    def __init__(self, place: Place, kind: str, message: str) -> None:
        super().__init__(message)
        self.place = place
        self.kind = kind


_STATUS: dict[type[Exception], int] = {
    ClientDisconnect: 400,
    NotFoundError: 404,
    TooLargeError: 413,
    InvalidError: 422,
    NotReadyError: 503,
}
_MEANING = {
    404: "No such model, version or op",
    413: "The body is over the size limit",
    422: "The request is not valid",
    503: "A kernel failed its check, so nothing is served",
}


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {
        status: {
            "description": _MEANING[status],
            "model": InvalidRequest if status == 422 else Problem,
        }
        for status in statuses
    }


def handle_errors(app: FastAPI) -> None:
    for kind in _STATUS:
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> JSONResponse:
    detail: Any = str(error)
    if isinstance(error, InvalidError):
        detail = [{"loc": ["body", *error.place], "msg": detail, "type": error.kind}]
    return JSONResponse({"detail": detail}, _STATUS[type(error)])
