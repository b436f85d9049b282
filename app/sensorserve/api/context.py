"""What a route needs to serve one request: the service, and the body within the limits.

Tells a route's own path from the prefix that a proxy or a host application puts before it.
"""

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
from sensorserve.serving.admission import Reservation
from sensorserve.serving.service import Service
from sensorserve.settings import Settings

SCOPE_KEY = "sensorserve"  # RequestMiddleware puts the service and the request's Reservation there.
MODEL_KEY = "sensorserve.model"  # The version that a prediction request has reached.

Result = TypeVar("Result")


def not_started() -> HTTPException:
    return HTTPException(
        503,
        "sensorserve's start-up has not run. Inside another application, add it with "
        'sensorserve.mount(app, "/ml"). Under an ASGI server, turn lifespan events on.',
    )


def upload_too_slow(seconds: float) -> TooSlowError:
    return TooSlowError(f"The body did not arrive within the limit of {seconds:g} s.")


async def receive_body(
    receive: Receive, held: Reservation, settings: Settings, limit: int = LARGE_BYTES
) -> bytes:
    """Gathers a body within the limits on its size, its time and the worker's memory."""
    task, body, late = asyncio.current_task(), bytearray(), []
    assert task is not None
    # This does the work of asyncio.timeout, which would cost a small request a twentieth more.
    timer = task.get_loop().call_later(settings.upload_seconds, lambda: late.append(task.cancel()))
    try:
        while (message := await receive())["type"] != "http.disconnect":
            chunk = message.get("body", b"")
            if len(body) + len(chunk) > limit:
                raise too_large(limit)
            held.add_body(chunk)
            body += chunk
            if not message.get("more_body"):
                return bytes(body)
    except asyncio.CancelledError:
        if late and not task.uncancel():
            raise upload_too_slow(settings.upload_seconds) from None
        raise
    finally:
        timer.cancel()
    raise ClientDisconnect


def service_of(request: Request) -> Service:
    return RequestContext(request).service


class RequestContext:
    __slots__ = ("_request", "headers", "held", "service")

    def __init__(self, request: Request) -> None:
        if SCOPE_KEY not in request.scope:
            raise not_started()
        self.service: Service
        self.held: Reservation
        self.service, self.held = request.scope[SCOPE_KEY]
        self.headers: Headers = dict(request.scope["headers"])
        self._request = request

    async def read_body(self, limit: int | None = None) -> bytes:
        """Returns the body, decompressed. One that declares too great a length is never read."""
        settings = self.service.settings
        limit = min(limit or settings.max_body_bytes, settings.max_body_bytes)
        if int(self.headers.get(b"content-length", 0)) > limit:
            raise too_large(limit)
        stream = self._request.stream()  # It also has a body that a user's dependency has read.

        async def receive() -> Message:
            chunk = await anext(stream, None)
            return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

        body = await receive_body(receive, self.held, settings, limit)
        if not body and b"upgrade" in self.headers:
            message = (
                "The body is empty. The client offers an HTTP/2 upgrade, for which plain uvicorn "
                "drops it. Use HTTP/1.1 with no Upgrade header, or run `sensorserve serve`"
            )
            raise InvalidError((), "upgrade", message)
        encoding = self.headers.get(b"content-encoding", b"").lower()
        if encoding not in (b"", b"identity"):
            body = await self.in_thread(partial(decompress, body, encoding, limit))
            self.held.add(len(body))
        return body

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        running = asyncio.wrap_future(self.service.decoding_pool.submit(work))
        return await self.cancel_on_disconnect(running)

    async def cancel_on_disconnect(self, work: Awaitable[Result]) -> Result:
        """Awaits the work, and cancels it if the client leaves. The body must have been read."""
        running, left = asyncio.ensure_future(work), False

        async def watch() -> None:
            nonlocal left
            if left := (await self._request.receive())["type"] == "http.disconnect":
                running.cancel()

        watching = asyncio.create_task(watch())
        try:
            return await running
        except asyncio.CancelledError:
            if left:
                raise ClientDisconnect from None
            raise
        finally:
            watching.cancel()


def without_prefix(path: str, prefix: str) -> str:
    return path[len(prefix) :] if prefix and f"{path}/".startswith(f"{prefix}/") else path


def route_path(scope: Scope) -> str:
    return without_prefix(scope["path"], scope.get("root_path", ""))
