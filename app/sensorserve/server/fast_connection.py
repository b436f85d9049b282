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
from sensorserve.api.request_log import RequestRecord
from sensorserve.errors import BusyError
from sensorserve.server.connection import Connection
from sensorserve.server.heads import Head
from sensorserve.serving.admission import Reservation


@dataclass(slots=True)
class _Offered:
    """A request that the fast path may take, from its headers until its answer."""

    target: Target
    head: Head
    record: RequestRecord
    body: bytearray
    started: bool = False


class FastConnection(Connection):
    """Gathers a likely request's body, however that arrives. ASGI gets whatever is declined."""

    def __init__(self, app: App, **arguments: Any) -> None:
        super().__init__(app, **arguments)
        assert app.entrance is not None
        self._fast_path = app.entrance.fast_path
        self._held = Reservation(self.service.budget)
        self._offered: _Offered | None = None

    def begin_request(self, head: Head) -> None:
        fast_path = self._fast_path if head.is_plain_post else None
        target = fast_path and fast_path.match(head.path, head.headers)
        if not target:
            super().begin_request(head)
            return
        record = RequestRecord("POST", self._prefix + head.path, head.headers)
        self._offered = _Offered(target, head, record, bytearray())
        self.expires = monotonic() + self.service.settings.upload_seconds

    def take_body(self, body: bytes) -> None:
        if self._offered is None:
            super().take_body(body)
        else:
            offered = self._offered
            offered.body += body
            try:
                self._held.add_body(body)
            except BusyError:
                self._hand_on(offered)

    def end_request(self) -> None:
        if (offered := self._offered) is not None:
            assert self._fast_path is not None
            target, headers, body = offered.target, offered.head.headers, bytes(offered.body)
            offered.started = self._fast_path.start(
                target, headers, body, self._held, self._respond
            )
            if offered.started:
                self.expires = math.inf
                return
            self._hand_on(offered)
        super().end_request()

    def expire(self) -> None:
        if self._offered is None or self._offered.started:
            super().expire()
        else:
            self._give_up(self._offered, upload_too_slow(self.service.settings.upload_seconds))

    def connection_lost(self, exc: Exception | None) -> None:
        if self._offered is not None and not self._offered.started:
            self._give_up(self._offered, ClientDisconnect())
        super().connection_lost(exc)

    def _hand_on(self, offered: _Offered) -> None:
        self._offered, self.expires = None, math.inf
        self._held.set(0)
        super().begin_request(offered.head)
        super().take_body(bytes(offered.body))

    def _give_up(self, offered: _Offered, error: Exception) -> None:
        self._last_request = True
        self._respond(error_reply(offered.target.route, error), None)

    def _respond(self, reply: Reply, fault: Exception | None) -> None:
        offered, self._offered = self._offered, None
        assert offered is not None
        self._last_request |= not offered.head.keep_alive
        usual = self.server_state.default_headers
        self.writer.send_reply(reply, usual, offered.record.id, self._last_request)
        self._held.set(0)
        self.on_response_complete()
        route, _, model, _ = offered.target
        offered.record.finish(self.service, route, reply.status, fault, model, fast=True)
