"""Gives each request its id, and adds it to the metrics and the access log once it is answered."""

import itertools
import logging
import os
import re
from time import perf_counter

from sensorserve.codecs.codec import Headers
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.service import Service

_log = logging.getLogger("sensorserve.access")

_is_valid_id = re.compile(rb"[\w.:=/+-]{1,128}").fullmatch
_ID_PREFIX, _counter = os.urandom(6).hex().encode(), itertools.count(1)


class RequestTracker:
    """Holds a request's id, and times it from the arrival of its headers."""

    __slots__ = ("_method", "_path", "_started", "id")

    def __init__(self, method: str, path: str, headers: Headers) -> None:
        self._method, self._path, self._started = method, path, perf_counter()
        sent = headers.get(b"x-request-id")
        self.id = sent if sent and _is_valid_id(sent) else b"%s-%x" % (_ID_PREFIX, next(_counter))

    def finish(
        self,
        service: Service,
        route: str,
        status: int,
        error: Exception | None = None,
        model: ServedModel | None = None,
        *,
        fast: bool = False,
    ) -> None:
        """Counts and logs the request. `error` is an unexpected exception, logged in full."""
        seconds = perf_counter() - self._started
        service.metrics.count_request(route, status, seconds, fast, model)
        if error is not None or status == 500 or service.settings.access_log:
            method, path, request_id = self._method, self._path[:200], self.id.decode()
            fields = {"request_id": request_id, "method": method, "path": path, "status": status}
            _log.log(
                logging.ERROR if error else logging.INFO,
                "%s %r %d %.1f ms %s",
                *(method, path, status, seconds * 1e3, request_id),
                exc_info=error,
                extra={"fields": fields | {"seconds": round(seconds, 6)}},
            )
