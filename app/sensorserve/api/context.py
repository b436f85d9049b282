"""Takes a request's body in and sends a large answer out, within the limits on size and time."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sensorserve.api.errors import InvalidError, TooLargeError, TooSlowError, UnsupportedError
from sensorserve.errors import BusyError
from sensorserve.serving.service import Service
from sensorserve.settings import Settings

ARRIVED = "sensorserve.arrived"  # In a scope: the server already has the whole body.
LARGE_BYTES = 256 * 1024  # Past this, parsing or encoding would hold up the event loop.
_REQUEST_BYTES = 16 * 1024  # About what a request holds beside its body.
_WINDOWS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}

Result = TypeVar("Result")


class Budget:
    """The bytes that all of a worker's requests hold, and the thread for their large bodies."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.held = 0
        self.pool = ThreadPoolExecutor(1, "body")  # One, since a parsed body is many times larger.


class RequestContext:
    """One request. The gate makes it, and releases what it holds once the answer has gone."""

    __slots__ = ("_arrived", "_budget", "_held", "_receive", "headers", "service")

    def __init__(self, scope: Scope, receive: Receive, budget: Budget) -> None:
        self.service: Service = scope["app"].state.service
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._arrived = scope.get(ARRIVED)
        self._receive, self._budget, self._held = receive, budget, 0

    def release(self) -> None:
        self._budget.held -= self._held

    def hold(self, size: int) -> None:
        """A request that is alone always fits."""
        budget = self._budget
        budget.held += size
        self._held += size
        if budget.held > budget.settings.max_queued_bytes and budget.held > self._held:
            limit = budget.settings.max_queued_bytes
            raise BusyError(f"Requests hold the limit of {limit:,} bytes. Try again shortly.")

    async def read(self, limit: int | None = None) -> bytes:
        """Refuses by the declared length if there is one, else as soon as the limit is passed."""
        settings = self._budget.settings
        limit = min(limit or settings.max_body_bytes, settings.max_body_bytes)
        if int(self.headers.get(b"content-length", 0)) > limit:
            raise _too_large(limit)
        self.hold(_REQUEST_BYTES)
        try:
            if self._arrived:  # A timer would cost a small request a twentieth of its time.
                body = await self._gather(limit)
            else:
                async with asyncio.timeout(settings.upload_seconds):
                    body = await self._gather(limit)
        except TimeoutError:
            raise TooSlowError(
                f"The body did not arrive within the limit of {settings.upload_seconds:g} s."
            ) from None
        encoding = self.headers.get(b"content-encoding")
        if encoding and encoding.lower() != b"identity":
            body = await self.in_thread(lambda: _decompress(body, encoding.lower(), limit))
            self.hold(len(body))
        return body

    async def _gather(self, limit: int) -> bytes:
        chunks, size = [], 0
        while (message := await self._receive())["type"] != "http.disconnect":
            chunks.append(chunk := message.get("body", b""))
            if (size := size + len(chunk)) > limit:
                raise _too_large(limit)
            self.hold(len(chunk))
            if not message.get("more_body"):
                return b"".join(chunks)
        raise ClientDisconnect

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        return await self.cancel_on_disconnect(asyncio.wrap_future(self._budget.pool.submit(work)))

    async def cancel_on_disconnect(self, work: Awaitable[Result]) -> Result:
        """Cancels the work if the client leaves. Call it only once the body has been read."""
        future, gone = asyncio.ensure_future(work), asyncio.ensure_future(self._receive())
        gone.add_done_callback(lambda _: future.cancel())
        try:
            return await future
        except asyncio.CancelledError:
            if gone.done():
                raise ClientDisconnect from None
            raise
        finally:
            gone.cancel()

    def reply(
        self, content: bytes, media_type: str, headers: dict[str, str] | None = None
    ) -> Response:
        if len(content) <= LARGE_BYTES:
            return Response(content, 200, headers, media_type)
        self.hold(len(content))
        response = _InParts(content, 200, headers, media_type)
        response.seconds = self._budget.settings.upload_seconds
        return response


class _InParts(Response):
    """Waits for the client to take each part, so that an unread answer stays on the budget."""

    seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async with asyncio.timeout(self.seconds):
                for first in range(0, len(self.body), LARGE_BYTES):
                    end = first + LARGE_BYTES
                    part = {"body": self.body[first:end], "more_body": end < len(self.body)}
                    await send({"type": "http.response.body", **part})
        except TimeoutError:
            return  # The server closes a connection whose answer is unfinished.


def _decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding not in _WINDOWS:
        raise UnsupportedError("The Content-Encoding must be gzip or deflate, or absent.")
    reader = zlib.decompressobj(_WINDOWS[encoding])
    try:
        body = reader.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidError((), "encoding", f"The body does not decompress: {error}") from None
    if len(body) > limit:
        raise _too_large(limit)
    if not reader.eof or reader.unused_data:
        raise InvalidError((), "encoding", "The body is not one whole compressed stream")
    return body


def _too_large(limit: int) -> TooLargeError:
    return TooLargeError(
        f"The body is over the limit of {limit:,} bytes. "
        "Send fewer rows at a time, or raise SENSORSERVE_MAX_BODY_BYTES."
    )
