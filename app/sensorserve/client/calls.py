"""One HTTP call: its request, when to try it again, and its error. It does no I/O itself."""

import contextlib
import random
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx
import orjson

from sensorserve.client.errors import (
    BY_STATUS,
    InvalidRequestError,
    ServiceError,
    UnavailableError,
)
from sensorserve.common.backoff import backoff_seconds

IN_FLIGHT = 3  # One part is being made or sent while the service works on another.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 60

Body = tuple[Mapping[str, str], bytes]  # Headers and content.
Result = TypeVar("Result")


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: Callable[[], Body] = lambda: ({}, b"")  # Made only when it is sent.
    query: Mapping[str, str] = field(default_factory=dict)

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        headers, content = self.body()
        return http.build_request(
            self.method, self.path, params=self.query, headers=headers, content=content
        )


# Yields calls that may run side by side, and is sent their answers or thrown the first error.
Conversation = Generator[Sequence[Call], list[httpx.Response], Result]


def settings(url: str, api_key: str | None, timeout: float) -> dict[str, Any]:
    """Returns the arguments of either kind of httpx client."""
    try:
        base = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InvalidRequestError(f"The service's URL is not valid: {error}") from None
    if base.scheme not in ("http", "https") or not base.host or base.query:
        raise InvalidRequestError("The service's URL must be like http://127.0.0.1:8000")
    if api_key and not api_key.strip().isprintable():  # httpx's own error would show it.
        raise InvalidRequestError("The API key holds a control character.")
    headers = {b"X-API-Key": api_key.strip().encode()} if api_key else {}
    return {"base_url": base, "headers": headers, "timeout": timeout}


def pause_before_retry(
    request: httpx.Request, outcome: httpx.Response | httpx.HTTPError, attempt: int, retries: int
) -> float:
    """Returns the seconds to wait after a failed attempt, or raises if that was the last."""
    url = request.url.copy_with(userinfo=b"", query=None)
    pause = backoff_seconds(attempt, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS / 2)
    pause *= 1 + random.random()  # So that many clients do not return together.
    if isinstance(outcome, httpx.Response):
        status, request_id = outcome.status_code, outcome.headers.get("x-request-id")
        message = f"{url} answered {status}: {_detail(outcome)}"
        error = BY_STATUS.get(status, ServiceError)(message, status, request_id)
        again, pause = isinstance(error, UnavailableError), max(pause, _retry_after(outcome))
    else:
        error = UnavailableError(f"No answer from {url}: {str(outcome) or type(outcome).__name__}")
        error.__cause__ = outcome
        # A withdrawal that did arrive would be refused the second time.
        unsent = isinstance(outcome, httpx.ConnectError | httpx.ConnectTimeout)
        again = unsent or (
            request.method != "DELETE" and not isinstance(outcome, httpx.ReadTimeout)
        )
    if not again or attempt >= retries or pause > _LONGEST_PAUSE_SECONDS:
        raise error
    return pause


def _retry_after(response: httpx.Response) -> float:
    text = response.headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return float(text)
    with contextlib.suppress(ValueError):
        return float(parsedate_to_datetime(text).timestamp() - time.time())
    return 0


def _detail(response: httpx.Response) -> str:
    try:
        reply = orjson.loads(response.content)
        detail = reply.get("detail") or reply["error"]
        if isinstance(detail, list):
            return f"{detail[0]['msg']} (at {'.'.join(map(str, detail[0]['loc']))})"
        return str(detail)
    except (ValueError, LookupError, TypeError, AttributeError):
        return "It is not sensorserve's reply."


def json_body(document: object) -> Callable[[], Body]:
    try:
        content = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise InvalidRequestError(f"The arguments cannot be sent as JSON: {error}") from None
    return lambda: ({"Content-Type": "application/json"}, content)


@contextlib.contextmanager
def understood(response: httpx.Response) -> Generator[None]:
    """Words a failure to read an answer that claimed success."""
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        url = response.url.copy_with(userinfo=b"", query=None)
        message = f"{url} is not a sensorserve service, or is older than this client."
        raise ServiceError(message, response.status_code) from error


def without_request_body(response: httpx.Response) -> httpx.Response:
    """Lets go of what was sent, which a response would keep for as long as the others take."""
    response.request = httpx.Request(response.request.method, response.url)
    return response
