"""The client for asyncio."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from operator import length_hint
from typing import Any, Concatenate, Self

import httpx

from sensorserve.client import calls
from sensorserve.client.calls import Arguments, Call, Conversation, Result
from sensorserve.client.conversations import Conversations
from sensorserve.client.errors import ServiceError

_MAX_INLINE_ROWS = 1000  # More are converted in a thread, so that they do not block the loop.


def _as_method(
    start: Callable[Concatenate[Conversations, Arguments], Conversation[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    """Returns a coroutine that runs a conversation, and has its arguments and its docstring."""

    @functools.wraps(start)
    async def method(
        self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        is_large = any(length_hint(value) > _MAX_INLINE_ROWS for value in (*args, *kwargs.values()))
        return await self.run(start(self.conversations, *args, **kwargs), in_thread=is_large)

    return method


class AsyncClient:
    """Has the methods of `Client`, as coroutines."""

    def __init__(
        self, url: str, api_key: str | None = None, *, timeout: float = 120, retries: int = 5
    ) -> None:
        self._http = httpx.AsyncClient(**calls.httpx_settings(url, api_key, timeout))
        self._retries, self.conversations = retries, Conversations()

    predict = _as_method(Conversations.predict)
    describe = _as_method(Conversations.describe)
    observe = _as_method(Conversations.observe)
    observations = _as_method(Conversations.observations)
    withdraw = _as_method(Conversations.withdraw)

    async def close(self) -> None:
        """Closes the connections, as the end of an `async with` block does."""
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run(self, conversation: Conversation[Result], *, in_thread: bool = False) -> Result:
        """Makes a conversation's calls, and returns its result. Its own code may use a thread."""
        step: Callable[[], Sequence[Call]] = conversation.__next__
        while True:
            pending, value = await asyncio.to_thread(_resume, step) if in_thread else _resume(step)
            if pending is None:
                result: Result = value
                return result
            try:
                responses = await map_concurrently(self._send, pending, calls.CONCURRENT_CALLS)
                step = functools.partial(conversation.send, responses)
            except ServiceError as error:
                step = functools.partial(conversation.throw, error)

    async def _send(self, call: Call) -> httpx.Response:
        request, attempt = call.request(self._http), 0
        while True:
            try:
                return calls.successful(await self._http.send(request))
            except httpx.HTTPError as error:
                pause = calls.pause_before_retry(request, error, attempt, self._retries)
            await asyncio.sleep(pause)
            attempt += 1


def _resume(step: Callable[[], Sequence[Call]]) -> tuple[Sequence[Call] | None, Any]:
    """Returns the next calls, or else the result: StopIteration cannot pass through a future."""
    try:
        return step(), None
    except StopIteration as end:
        return None, end.value


async def map_concurrently(
    function: Callable[[Any], Awaitable[Result]], items: Sequence[Any], limit: int
) -> list[Result]:
    """Awaits the function on each item, `limit` at a time. The first error cancels the rest."""
    if len(items) == 1:
        return [await function(items[0])]
    waiting, results = enumerate(items), {}

    async def work() -> None:
        for i, item in waiting:
            results[i] = await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(limit):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[i] for i in range(len(items))]
