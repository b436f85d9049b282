"""Serves small, valid prediction requests without FastAPI's router.

For one row, the router costs more than all the rest. This uses the routes' own codecs and the same
inference step. It declines any request that is refused or too large to run inline, and the router
then serves that as if this had not seen it.

Two callers feed it: the connection, under `sensorserve serve`, and otherwise RequestMiddleware.
"""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fastapi.routing import RouteContext

from sensorserve.api.access import KeyCheck
from sensorserve.api.errors import EXPECTED, Reply, error_reply
from sensorserve.api.inference import CODECS
from sensorserve.codecs.codec import LARGE_BYTES, Codec, Headers
from sensorserve.errors import NotFoundError
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.admission import Reservation
from sensorserve.serving.service import Service

_UNUSUAL = frozenset({b"content-encoding", b"expect", b"transfer-encoding", b"upgrade"})

Respond = Callable[[Reply, Exception | None], None]  # With any unexpected exception, for the log.


class Target(NamedTuple):
    route: str
    codec: Codec
    model: ServedModel
    by_number: bool


class FastPath:
    def __init__(
        self, service: Service, key: KeyCheck | None, routes: Iterable[RouteContext]
    ) -> None:
        self._service, self._key = service, key
        self._max_bytes = min(LARGE_BYTES, service.settings.max_body_bytes)
        self._routes = [route for route in routes if route.endpoint in CODECS]
        self._catalog = service.catalog
        self._targets: dict[str, Target] = {}  # By path. It holds only that catalog's models.

    def match(self, path: str, headers: Headers) -> Target | None:
        """Returns what would serve a POST with this path and these headers, or None to decline."""
        if (
            not 0 < int(headers.get(b"content-length", 0)) <= self._max_bytes
            or not _UNUSUAL.isdisjoint(headers)
            or (self._key is not None and not self._key.accepts(headers))
        ):
            return None
        if self._catalog is not self._service.catalog:
            self._catalog, self._targets = self._service.catalog, {}
        return self._targets.get(path) or self._find_target(path)

    def start(
        self, target: Target, headers: Headers, body: bytes, held: Reservation, respond: Respond
    ) -> bool:
        """Starts the request, or returns False to decline. `respond` is called in the next turn."""
        service, (_, codec, model, by_number) = self._service, target
        if by_number:
            service.demand.used.add(model)
        try:
            request = codec.decode(body, headers, model, service.settings.max_rows)
            if not model.runs_inline(request):
                return False
            service.inference.submit(model, request, held, _Waiter(target, request, respond))
        except Exception:  # The router meets it again, and answers it.
            return False
        return True

    def _find_target(self, path: str) -> Target | None:
        for route in self._routes:
            if route.path and route.endpoint and (found := route.path_regex.fullmatch(path)):
                with contextlib.suppress(NotFoundError):
                    model = self._catalog.find(**found.groupdict())
                    if model.max_inline_rows:
                        codec, by_number = CODECS[route.endpoint], "version" in found.groupdict()
                        self._targets[path] = Target(route.path, codec, model, by_number)
        return self._targets.get(path)


@dataclass(slots=True)
class _Waiter:
    """Stands where the batcher would have a future, and responds the moment it has its result."""

    target: Target
    request: InferenceRequest
    respond: Respond

    def done(self) -> bool:
        return False

    def set_result(self, result: InferenceResult, /) -> None:
        try:
            _, codec, model, _ = self.target
            headers, parts = codec.encode(model, self.request, result)
            body = b"".join(parts)
        except Exception as error:  # It must not cost the rest of the batch their answers.
            self.set_exception(error)
        else:
            self.respond(Reply(200, headers, body), None)

    def set_exception(self, error: Exception, /) -> None:
        fault = None if isinstance(error, EXPECTED) else error
        self.respond(error_reply(self.target.route, error), fault)
