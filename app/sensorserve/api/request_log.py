"""Gives each request its id, and records it in the metrics and the log once it is answered."""

import itertools
import logging
import os
import re
from time import perf_counter

from sensorserve.codecs.codec import Headers
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.service import Service

log = logging.getLogger("sensorserve.access")

_USABLE_ID = re.compile(rb"[\w.:=/+-]{1,128}").fullmatch
_PREFIX, _numbers = os.urandom(6).hex().encode(), itertools.count(1)


class RequestRecord:
    """Make one when a request's headers have arrived."""

    __slots__ = ("_method", "_path", "_started", "id")

    def __init__(self, method: str, path: str, headers: Headers) -> None:
        self._method, self._path, self._started = method, path, perf_counter()
        given = headers.get(b"x-request-id")
        self.id = given if given and _USABLE_ID(given) else b"%s-%x" % (_PREFIX, next(_numbers))

    def finish(
        self,
        service: Service,
        route: str,
        status: int,
        fault: Exception | None = None,
        model: ServedModel | None = None,
        *,
        fast: bool = False,
    ) -> None:
        """Counts the request. `fault` is an unexpected exception, whose traceback is logged."""
        seconds = perf_counter() - self._started
        service.metrics.count_request(route, status, seconds, fast, model)
        if fault is not None or status == 500 or service.settings.access_log:
            method, path, request_id = self._method, self._path[:200], self.id.decode()
            fields = {"request_id": request_id, "method": method, "path": path, "status": status}
            log.log(
                logging.ERROR if fault else logging.INFO,
                "%s %r %d %.1f ms %s",
                *(method, path, status, seconds * 1e3, request_id),
                exc_info=fault,
                extra={"fields": fields | {"seconds": round(seconds, 6)}},
            )
