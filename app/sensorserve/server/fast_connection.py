"""A connection that offers each request to the fast path before it starts an ASGI task."""

import math
from dataclasses import dataclass
from time import monotonic
from typing import Any

from starlette.requests import ClientDisconnect

from sensorserve.api.app import App
from sensorserve.api.context import upload_too_slow
from sensorserve.api.errors import Reply, error_reply
from sensorserve.api.fast_path import Target
from sensorserve.api.request_log import RequestTracker
from sensorserve.errors import BusyError
from sensorserve.server.connection import Connection
from sensorserve.server.heads import Head
from sensorserve.serving.requests.budget import Reservation


@dataclass(slots=True)
class _FastRequest:
    """A request that the fast path may take, from its headers until its response."""

    target: Target
    head: Head
    tracker: RequestTracker
    body: bytearray
    started: bool = False


class FastConnection(Connection):
    """Buffers and serves the requests that the fast path takes. The others go on to ASGI."""

    def __init__(self, app: App, **arguments: Any) -> None:
        super().__init__(app, **arguments)
        assert app.request_middleware is not None
        self._fast_path = app.request_middleware.fast_path
        self._memory = Reservation(self.service.budget)
        self._request: _FastRequest | None = None

    def begin_request(self, head: Head) -> None:
        """Starts buffering if the head matches the fast path, and otherwise starts an ASGI task."""
        fast_path = self._fast_path if head.is_plain_post else None
        target = fast_path and fast_path.match(head.path, head.headers)
        if not target:
            super().begin_request(head)
            return
        tracker = RequestTracker("POST", self._prefix + head.path, head.headers)
        self._request = _FastRequest(target, head, tracker, bytearray())
        self.expires = monotonic() + self.service.settings.upload_seconds

    def receive_body(self, body: bytes) -> None:
        """Buffers a chunk, and falls back to ASGI if the memory budget is full."""
        if (request := self._request) is None:
            super().receive_body(body)
        else:
            request.body += body
            try:
                self._memory.add_body(body)
            except BusyError:
                self._fall_back(request)

    def end_request(self) -> None:
        """Submits the buffered request, and falls back to ASGI if the fast path declines it."""
        if (request := self._request) is not None:
            assert self._fast_path is not None
            target, headers, body = request.target, request.head.headers, bytes(request.body)
            if self._fast_path.start(target, headers, body, self._memory, self._respond):
                request.started, self.expires = True, math.inf
                return
            self._fall_back(request)
        super().end_request()

    def expire(self) -> None:
        """Responds with 408 if a body being buffered is late, and otherwise expires as usual."""
        if self._request is None or self._request.started:
            super().expire()
        else:
            self._fail(self._request, upload_too_slow(self.service.settings.upload_seconds))

    def connection_lost(self, exc: Exception | None) -> None:
        """Counts a request that was still being buffered as a 499, and then cleans up as usual."""
        if self._request is not None and not self._request.started:
            self._fail(self._request, ClientDisconnect())
        super().connection_lost(exc)

    def _fall_back(self, request: _FastRequest) -> None:
        self._request, self.expires = None, math.inf
        self._memory.set(0)
        super().begin_request(request.head)
        super().receive_body(bytes(request.body))

    def _fail(self, request: _FastRequest, error: Exception) -> None:
        self._must_close = True
        self._respond(error_reply(request.target.route, error), None)

    def _respond(self, reply: Reply, error: Exception | None) -> None:
        request, self._request = self._request, None
        assert request is not None
        self._must_close |= not request.head.keep_alive
        common = self.server_state.default_headers
        self.writer.send_reply(reply, common, request.tracker.id, self._must_close)
        self._memory.set(0)
        self.on_response_complete()
        route, _, model, _ = request.target
        request.tracker.finish(self.service, route, reply.status, error, model, fast=True)
