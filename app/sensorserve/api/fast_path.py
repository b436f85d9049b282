"""A short cut from the socket to the batcher, for small prediction requests that are in order.

For one row, ASGI's task, events and messages cost as much as all the rest. This takes only what it
is sure to answer with 200, by the routes' own parser and encoder. Anything else is declined, and
goes the usual way to get its error.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from starlette.routing import Route

from sensorserve.api.access import KeyCheck
from sensorserve.api.errors import HANDLED, error_response
from sensorserve.api.middleware import request_id_for
from sensorserve.api.routes import predict
from sensorserve.codecs.rows import Question, parse_request
from sensorserve.model.result import InferenceResult
from sensorserve.serving.catalog import ServedModel
from sensorserve.serving.service import Service

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 8192
_ROUTES = [route for route in predict.router.routes if isinstance(route, Route)]

Respond = Callable[[int, bytes, bytes], None]  # The status, further header lines, and the body.


class FastPath:
    def __init__(self, service: Service) -> None:
        self._service, key = service, service.settings.api_key
        self._key = KeyCheck(key.get_secret_value()) if key else None
        self._limit = min(_MAX_BODY_BYTES, service.settings.max_body_bytes)
        self.finish = service.batcher.run_quick  # Answers whatever it has taken, at once.

    def may_take(self, url: bytes, headers: dict[bytes, bytes]) -> bool:
        return (
            url.endswith(b"/predict")
            and 0 < int(headers.get(b"content-length", 0)) <= self._limit
            and headers.keys().isdisjoint((b"expect", b"content-encoding", b"upgrade"))
        )

    def take(self, url: bytes, headers: dict[bytes, bytes], body: bytes, respond: Respond) -> bool:
        """If it does, it calls `respond` by the end of this turn of the event loop."""
        started, service, path = perf_counter(), self._service, url.decode("latin-1")
        for route in _ROUTES:
            if found := route.path_regex.fullmatch(path):
                break
        else:
            return False
        try:
            if self._key is not None:
                self._key.require(path, headers)
            service.require_ready()
            model = service.catalog.find(*found.groups())
            if not model.max_inline_rows:
                return False
            rows, question = parse_request(body, model.predictor.inputs, service.settings.max_rows)
        except HANDLED:
            return False
        if len(rows) > model.max_inline_rows or (question.intervals and model.card.margins is None):
            return False
        id_line = b"x-request-id: %s\r\n" % request_id_for(headers)
        reply = _Reply(service, model, question, route.path, id_line, started, respond)
        service.batcher.submit_quick(model, rows, reply)
        return True


@dataclass(slots=True)
class _Reply:
    """Stands where the batcher would have a future, and answers the moment it is resolved."""

    service: Service
    model: ServedModel
    question: Question[Any]
    route: str
    id_line: bytes
    started: float
    respond: Respond

    def done(self) -> bool:
        return False

    def set_result(self, answers: InferenceResult, /) -> None:
        try:
            body = predict.encode(self.model, answers, self.question)
        except Exception as error:  # It must not cost the rest of the batch their answers.
            self.set_exception(error)
        else:
            self._send(200, b"", body)

    def set_exception(self, error: Exception, /) -> None:
        if isinstance(error, HANDLED):
            response = error_response(self.route, error)
            self._send(response.status_code, b"retry-after: 1\r\n", bytes(response.body))
        else:
            log.error("A prediction failed", exc_info=error)
            self._send(500, b"", b'{"detail": "Internal Server Error"}')

    def _send(self, status: int, lines: bytes, body: bytes) -> None:
        self.respond(status, self.id_line + lines, body)
        self.service.metrics.count_request(self.route, status, perf_counter() - self.started)
