"""What every request passes through: its id, the key, the memory budget, metrics and the log.

It also calls the prediction routes itself. FastAPI's routing and dependency machinery would cost
more than everything else that they do.
"""

import itertools
import logging
import os
import re
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from starlette.requests import Request
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sensorserve.api.access import KeyCheck
from sensorserve.api.context import Budget, RequestContext
from sensorserve.api.errors import HANDLED, error_response
from sensorserve.settings import Settings

log = logging.getLogger("sensorserve.access")

_USABLE_ID = re.compile(rb"[\w.:=/+-]{1,128}").fullmatch
_PREFIX, _numbers = os.urandom(6).hex().encode(), itertools.count(1)


def request_id_for(headers: dict[bytes, bytes]) -> bytes:
    given = headers.get(b"x-request-id")
    return given if given and _USABLE_ID(given) else b"%s-%x" % (_PREFIX, next(_numbers))


class RequestMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, direct: Sequence[BaseRoute]) -> None:
        self._app, self._access_log = app, settings.access_log
        self._key = KeyCheck(settings.api_key.get_secret_value()) if settings.api_key else None
        self._budget = Budget(settings)
        self._direct = [route for route in direct if isinstance(route, Route)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = perf_counter(), 500
        exchange = scope["sensorserve"] = RequestContext(scope, receive, self._budget)
        request_id = request_id_for(exchange.headers)
        path = scope["path"].removeprefix(scope.get("root_path", ""))

        def send_with_id(message: Message) -> Any:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            return send(message)

        try:
            try:
                if self._key is not None:
                    self._key.require(path, exchange.headers)
                endpoint, arguments = self._match(scope, path)
                if endpoint is None:
                    return await self._app(scope, receive, send_with_id)
                response = await endpoint(Request(scope), **arguments)
            except HANDLED as error:
                response = error_response(path, error)
            await response(scope, receive, send_with_id)
        finally:
            exchange.release()
            seconds, route = perf_counter() - started, getattr(scope.get("route"), "path", "other")
            exchange.service.metrics.count_request(route, status, seconds)
            if self._access_log or status == 500:
                _log(scope, request_id.decode(), status, seconds)

    def _match(self, scope: Scope, path: str) -> tuple[Callable[..., Any] | None, dict[str, str]]:
        if scope["method"] == "POST":
            for route in self._direct:
                if found := route.path_regex.fullmatch(path):
                    scope["route"] = route
                    return route.endpoint, found.groupdict()
        return None, {}


def _log(scope: Scope, request_id: str, status: int, seconds: float) -> None:
    method, path = scope["method"], scope["path"][:200]
    fields = {"request_id": request_id, "method": method, "path": path, "status": status}
    extra = {"fields": fields | {"seconds": round(seconds, 6)}}
    log.info("%s %r %d %.1f ms %s", method, path, status, seconds * 1e3, request_id, extra=extra)
