"""The synchronous client."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Concatenate, Self

import httpx

from sensorserve.client import calls
from sensorserve.client.calls import Arguments, Call, Conversation, Result
from sensorserve.client.conversations import Conversations
from sensorserve.client.errors import ServiceError


def _as_method(
    start: Callable[Concatenate[Conversations, Arguments], Conversation[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    """Returns a method that runs a conversation, and has its arguments and its docstring."""

    @functools.wraps(start)
    def method(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.run(start(self.conversations, *args, **kwargs))

    return method


class Client:
    """Calls a sensorserve service. Threads may share one. `model=None` is the default model."""

    def __init__(
        self, url: str, api_key: str | None = None, *, timeout: float = 120, retries: int = 5
    ) -> None:
        """`timeout` is how many seconds a request may stall. `retries` is also per request."""
        self._http = httpx.Client(**calls.httpx_settings(url, api_key, timeout))
        self._retries, self.conversations = retries, Conversations()

    predict = _as_method(Conversations.predict)
    describe = _as_method(Conversations.describe)
    observe = _as_method(Conversations.observe)
    observations = _as_method(Conversations.observations)
    withdraw = _as_method(Conversations.withdraw)

    def close(self) -> None:
        """Closes the connections, as the end of a `with` block does."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, conversation: Conversation[Result]) -> Result:
        """Makes the calls of one of `conversations`, with retries, and returns its result."""
        try:
            pending = next(conversation)
            while True:
                try:
                    responses = self._send_all(pending)
                except ServiceError as error:
                    pending = conversation.throw(error)
                else:
                    pending = conversation.send(responses)
        except StopIteration as end:
            result: Result = end.value
            return result

    def _send_all(self, pending: Sequence[Call]) -> list[httpx.Response]:
        abandoned = Event()
        if len(pending) == 1:
            return [self._send(pending[0], abandoned)]
        with ThreadPoolExecutor(calls.CONCURRENT_CALLS, "sensorserve-client") as pool:
            try:
                return list(pool.map(lambda call: self._send(call, abandoned), pending))
            finally:
                abandoned.set()

    def _send(self, call: Call, abandoned: Event) -> httpx.Response:
        request, attempt = call.request(self._http), 0
        while True:
            try:
                return calls.successful(self._http.send(request))
            except httpx.HTTPError as error:
                if abandoned.wait(calls.pause_before_retry(request, error, attempt, self._retries)):
                    raise ServiceError("Another part of the call has failed.") from None
            attempt += 1
