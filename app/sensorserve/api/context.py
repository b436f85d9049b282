"""A request's service, path and body, with the limits on the body's size and upload time."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope

from sensorserve.codecs.codec import LARGE_BYTES, Headers
from sensorserve.codecs.compression import decompress, too_large
from sensorserve.errors import InvalidError, TooSlowError
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.requests.budget import Reservation
from sensorserve.serving.service import Service
from sensorserve.settings import Settings

SCOPE_KEY = "sensorserve"  # In an ASGI scope: the service, and the request's Reservation.
MODEL_KEY = "sensorserve.model"  # In an ASGI scope: the version that serves a prediction.
_DROPPED_BODY = (
    "The body is empty, because plain uvicorn drops it when the client offers an HTTP/2 upgrade. "
    "Use HTTP/1.1 with no Upgrade header, or run `sensorserve serve`"
)
_T = TypeVar("_T")


def not_started() -> HTTPException:
    """Returns the error for a request that arrives before the application's start-up has run."""
    return HTTPException(
        503,
        "sensorserve's start-up has not run. Inside another application, add it with "
        'sensorserve.mount(app, "/ml"). Under an ASGI server, turn lifespan events on.',
    )


def upload_too_slow(seconds: float) -> TooSlowError:
    """Returns the error for a body that did not arrive in time."""
    return TooSlowError(f"The body did not arrive within the limit of {seconds:g} s.")


async def receive_body(
    receive: Receive, reservation: Reservation, settings: Settings, limit: int = LARGE_BYTES
) -> bytes:
    """Reads a whole body, within the limits on its size, upload time and the worker's memory."""
    task, body, fired = asyncio.current_task(), bytearray(), []
    assert task is not None
    # asyncio.timeout does the same, but would make a small request 5% slower.
    timer = task.get_loop().call_later(settings.upload_seconds, lambda: fired.append(task.cancel()))
    try:
        while (message := await receive())["type"] != "http.disconnect":
            chunk = message.get("body", b"")
            if len(body) + len(chunk) > limit:
                raise too_large(limit)
            reservation.add_body(chunk)
            body += chunk
            if not message.get("more_body"):
                return bytes(body)
    except asyncio.CancelledError:
        if fired and not task.uncancel():
            raise upload_too_slow(settings.upload_seconds) from None
        raise
    finally:
        timer.cancel()
    raise ClientDisconnect


def service_of(request: Request) -> Service:
    """Returns the running service, or raises a 503 if it has not been started."""
    if SCOPE_KEY not in request.scope:
        raise not_started()
    service: Service = request.scope[SCOPE_KEY][0]
    return service


class RequestContext:
    """Gives a route the service, the body within its limits, and a thread for slow decoding."""

    __slots__ = ("_request", "headers", "reservation", "service")

    def __init__(self, request: Request) -> None:
        self._request, self.service = request, service_of(request)
        self.reservation: Reservation = request.scope[SCOPE_KEY][1]
        self.headers: Headers = dict(request.scope["headers"])

    async def read_body(self, limit: int | None = None, model: ServedModel | None = None) -> bytes:
        """Returns the decompressed body. If Content-Length is over the limit, nothing is read.

        A body with readings for `model` may be larger, if the rows that it averages need that.
        """
        settings = self.service.settings
        limit = min(limit or settings.max_body_bytes, settings.max_body_bytes)
        limit = model.body_limit(limit) if model else limit
        if int(self.headers.get(b"content-length", 0)) > limit:
            raise too_large(limit)
        stream = self._request.stream()  # It replays a body that a user's dependency has read.

        async def receive() -> Message:
            chunk = await anext(stream, None)
            return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

        body = await receive_body(receive, self.reservation, settings, limit)
        if not body and b"upgrade" in self.headers:
            raise InvalidError((), "upgrade", _DROPPED_BODY)
        encoding = self.headers.get(b"content-encoding", b"").lower()
        if encoding not in (b"", b"identity"):
            body = await self.in_thread(partial(decompress, body, encoding, limit))
            self.reservation.add(len(body))
        return body

    async def in_thread(self, work: Callable[[], _T]) -> _T:
        """Runs the work on the decoding thread, and cancels it if the client disconnects first."""
        running = asyncio.wrap_future(self.service.decoding_pool.submit(work))
        return await self.cancel_on_disconnect(running)

    async def cancel_on_disconnect(self, work: Awaitable[_T]) -> _T:
        """Awaits the work, and cancels it if the client disconnects. Read the body first."""
        running, disconnected = asyncio.ensure_future(work), False

        async def watch() -> None:
            nonlocal disconnected
            if disconnected := (await self._request.receive())["type"] == "http.disconnect":
                running.cancel()

        watching = asyncio.create_task(watch())
        try:
            return await running
        except asyncio.CancelledError:
            if disconnected:
                raise ClientDisconnect from None
            raise
        finally:
            watching.cancel()


def without_prefix(path: str, prefix: str) -> str:
    """Returns the path without the prefix, if it starts with that prefix's whole segments."""
    return path[len(prefix) :] if prefix and f"{path}/".startswith(f"{prefix}/") else path


def route_path(scope: Scope) -> str:
    """Returns the request's path without the prefix of a proxy or a host application."""
    return without_prefix(scope["path"], scope.get("root_path", ""))
