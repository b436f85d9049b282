"""Serves small, valid prediction requests without FastAPI's router.

For one row, the router costs more than everything else together. The fast path uses the routes'
own codecs and admission. It declines a request that is invalid or too large to run on the event
loop, and the router then serves that request from the start.

FastConnection calls it under `sensorserve serve`, and RequestMiddleware under any other server.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fastapi.routing import RouteContext, iter_route_contexts
from starlette.routing import BaseRoute

from sensorserve.api.access import KeyCheck
from sensorserve.api.errors import EXPECTED_ERRORS, Reply, error_reply
from sensorserve.api.inference import FAST_PATH_CODECS
from sensorserve.codecs.codec import LARGE_BYTES, Codec, Headers
from sensorserve.errors import BusyError, NotFoundError
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.requests.budget import Reservation
from sensorserve.serving.service import Service

_ROUTER_ONLY = frozenset({b"content-encoding", b"expect", b"transfer-encoding", b"upgrade"})
_Respond = Callable[[Reply, Exception | None], None]  # Also takes an unexpected exception, to log.


def prediction_routes(routes: list[BaseRoute]) -> list[RouteContext]:
    """Returns the routes that the fast path can serve."""
    return [route for route in iter_route_contexts(routes) if route.endpoint in FAST_PATH_CODECS]


class Target(NamedTuple):
    """What a URL path resolves to: a route's template, its codec and a model version."""

    route: str
    codec: Codec
    model: ServedModel
    names_version: bool


class FastPath:
    """Decides which requests can skip the router, and submits those to the batcher."""

    def __init__(self, service: Service, key: KeyCheck | None, routes: list[BaseRoute]) -> None:
        self._service, self._key, self._routes = service, key, prediction_routes(routes)
        self._max_bytes = min(LARGE_BYTES, service.settings.max_body_bytes)
        self._catalog = service.models.catalog
        self._targets: dict[str, Target] = {}  # By path. Emptied when the catalog is replaced.

    def match(self, path: str, headers: Headers) -> Target | None:
        """Returns the target of a POST with this path and these headers, or None to decline."""
        if (
            not 0 < int(headers.get(b"content-length", 0)) <= self._max_bytes
            or not _ROUTER_ONLY.isdisjoint(headers)
            or (self._key is not None and not self._key.accepts(headers))
        ):
            return None
        if self._catalog is not self._service.models.catalog:
            self._catalog, self._targets = self._service.models.catalog, {}
        return self._targets.get(path) or self._find_target(path)

    def start(
        self, target: Target, headers: Headers, body: bytes, memory: Reservation, respond: _Respond
    ) -> bool:
        """Submits the request, or returns False to decline. The event loop then calls `respond`."""
        service, (_, codec, model, names_version) = self._service, target
        if names_version:
            service.models.used.add(model)
        try:
            request = codec.decode(body, headers, model, service.settings.max_rows)
            if not model.runs_inline(request):
                return False
            service.admission.submit(model, request, memory, _Waiter(target, request, respond))
        except Exception:  # The router will raise it again, and respond with the error.
            return False
        return True

    def _find_target(self, path: str) -> Target | None:
        for route in self._routes:
            if route.path and route.endpoint and (match := route.path_regex.fullmatch(path)):
                with contextlib.suppress(NotFoundError, BusyError):
                    model = self._catalog.find(**(names := match.groupdict()))
                    if model.max_inline_rows:
                        codec = FAST_PATH_CODECS[route.endpoint]
                        self._targets[path] = Target(route.path, codec, model, "version" in names)
        return self._targets.get(path)


@dataclass(slots=True)
class _Waiter:
    """Stands in for the batcher's future, and responds as soon as it is given a result."""

    target: Target
    request: InferenceRequest
    respond: _Respond

    def done(self) -> bool:
        return False

    def set_result(self, result: InferenceResult, /) -> None:
        try:
            _, codec, model, _ = self.target
            headers, parts = codec.encode(model, self.request, result)
            body = b"".join(parts)
        except Exception as error:  # The rest of the batch must still get their responses.
            self.set_exception(error)
        else:
            self.respond(Reply(200, headers, body), None)

    def set_exception(self, error: Exception, /) -> None:
        unexpected = None if isinstance(error, EXPECTED_ERRORS) else error
        self.respond(error_reply(self.target.route, error), unexpected)
