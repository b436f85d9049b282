"""Describes an HTTP call, and decides on its retries and errors. It does no I/O itself."""

import contextlib
import random
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, ParamSpec, TypeVar

import httpx
import orjson

from sensorserve.client.errors import (
    ERROR_BY_STATUS,
    InvalidRequestError,
    ServiceError,
    UnavailableError,
)
from sensorserve.common.backoff import backoff_seconds

CONCURRENT_CALLS = 3  # One part is being encoded or sent while the service works on another.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 60

Body = tuple[Mapping[str, str], bytes]  # Headers and content.
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Call:
    """One HTTP request to the service."""

    method: str
    path: str
    body: Callable[[], Body] = lambda: ({}, b"")  # It is built only when the call is sent.
    query: Mapping[str, str] = field(default_factory=dict)

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        """Builds the request, with its body, for this httpx client."""
        headers, content = self.body()
        return http.build_request(
            self.method, self.path, params=self.query, headers=headers, content=content
        )


# A generator that yields calls, which may run concurrently. A client sends it their responses,
# or throws the first error into it, until it returns its result.
Conversation = Generator[Sequence[Call], list[httpx.Response], Result]


def httpx_settings(url: str, api_key: str | None, timeout: float) -> dict[str, Any]:
    """Checks the URL and the key, and returns the arguments for either kind of httpx client."""
    try:
        base = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InvalidRequestError(f"The service's URL is not valid: {error}") from None
    if base.scheme not in ("http", "https") or not base.host or base.query:
        raise InvalidRequestError("The service's URL must be like http://127.0.0.1:8000")
    if api_key and not api_key.strip().isprintable():  # httpx's own error would show the key.
        raise InvalidRequestError("The API key holds a control character.")
    headers = {b"X-API-Key": api_key.strip().encode()} if api_key else {}
    return {"base_url": base, "headers": headers, "timeout": timeout}


def pause_before_retry(
    request: httpx.Request, failure: httpx.HTTPError, attempt: int, retries: int
) -> float:
    """Returns the seconds to wait after a failed attempt, or raises its error if none follows."""
    url = request.url.copy_with(userinfo=b"", query=None)
    pause = backoff_seconds(attempt, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS / 2)
    pause *= 1 + random.random()  # Jitter, so that many clients do not retry together.
    if isinstance(failure, httpx.HTTPStatusError):
        reply = failure.response
        status, request_id = reply.status_code, reply.headers.get("x-request-id")
        message = f"{url} answered {status}: {_error_detail(reply)}"
        error = ERROR_BY_STATUS.get(status, ServiceError)(message, status, request_id)
        may_retry, pause = isinstance(error, UnavailableError), max(pause, _retry_after(reply))
    else:
        error = UnavailableError(f"No answer from {url}: {str(failure) or type(failure).__name__}")
        was_not_sent = isinstance(failure, httpx.ConnectError | httpx.ConnectTimeout)
        is_repeatable = request.method != "DELETE"  # A second withdrawal would be refused.
        may_retry = was_not_sent or (is_repeatable and not isinstance(failure, httpx.ReadTimeout))
    if not may_retry or attempt >= retries or pause > _LONGEST_PAUSE_SECONDS:
        raise error from (None if error.status else failure)
    return pause


def _retry_after(response: httpx.Response) -> float:
    text = response.headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return float(text)
    with contextlib.suppress(ValueError):
        return float(parsedate_to_datetime(text).timestamp() - time.time())
    return 0


def _error_detail(response: httpx.Response) -> str:
    try:
        reply = orjson.loads(response.content)
        detail = reply.get("detail") or reply["error"]
        if isinstance(detail, list):
            return f"{detail[0]['msg']} (at {'.'.join(map(str, detail[0]['loc']))})"
        return str(detail)
    except (ValueError, LookupError, TypeError, AttributeError):
        return "The reply did not come from sensorserve."


def json_body(document: object) -> Callable[[], Body]:
    """Encodes the document at once, and returns it as the `body` of a call."""
    try:
        content = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise InvalidRequestError(f"The arguments cannot be sent as JSON: {error}") from None
    return lambda: ({"Content-Type": "application/json"}, content)


@contextlib.contextmanager
def parsing(response: httpx.Response) -> Generator[None]:
    """Raises ServiceError if the block cannot parse a successful response."""
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        url = response.url.copy_with(userinfo=b"", query=None)
        message = f"{url} is not a sensorserve service, or is older than this client."
        raise ServiceError(message, response.status_code) from error


def successful(response: httpx.Response) -> httpx.Response:
    """Returns a 200 response, without the memory of its request's body. Any other is raised."""
    if response.status_code != 200:
        raise httpx.HTTPStatusError("", request=response.request, response=response)
    response.request = httpx.Request(response.request.method, response.url)
    return response
