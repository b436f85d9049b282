"""The client for asyncio."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import length_hint
from typing import Any, Self

import httpx

from sensorserve.client.calls import (
    IN_FLIGHT,
    Call,
    Conversation,
    Result,
    pause_before_retry,
    settings,
    without_request_body,
)
from sensorserve.client.conversations import Conversations, Json, Time, Version
from sensorserve.client.errors import ServiceError

_ROWS_ON_THE_LOOP = 1000  # More are converted in a thread.


class AsyncClient:
    """Has the methods of `Client`, as coroutines."""

    def __init__(
        self, url: str, api_key: str | None = None, *, timeout: float = 120, retries: int = 5
    ) -> None:
        self._http, self._retries = httpx.AsyncClient(**settings(url, api_key, timeout)), retries
        self._conversations = Conversations()

    async def predict(
        self,
        rows: Any,
        model: str | None = None,
        asset: str | None = None,
        intervals: bool = False,
        *,
        version: Version = None,
        history: Any = None,
        check_sensors: bool = False,
    ) -> Any:
        conversation = self._conversations.predict(
            rows, model, asset, intervals, version, history, check_sensors
        )
        is_large = length_hint(rows) > _ROWS_ON_THE_LOOP
        return await self._run(conversation, in_thread=is_large)

    async def describe(self, model: str | None = None, version: Version = None) -> Json:
        return await self._run(self._conversations.describe(model, version))

    async def observe(
        self,
        features: Any,
        measured: Mapping[str, float],
        model: str | None = None,
        asset: str | None = None,
        *,
        time: Time = None,
        id: str | None = None,
        history: Any = None,
    ) -> Json:
        fields = {"asset": asset, "time": time, "id": id, "history": history}
        return await self._run(self._conversations.observe(features, measured, model, fields))

    async def observations(
        self,
        model: str | None = None,
        asset: str | None = None,
        *,
        start: Time = None,
        end: Time = None,
    ) -> list[Json]:
        return await self._run(self._conversations.observations(model, asset, start, end))

    async def withdraw(
        self, id: str, model: str | None = None, *, reason: str | None = None
    ) -> Json:
        return await self._run(self._conversations.withdraw(id, model, reason))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, conversation: Conversation[Result], *, in_thread: bool = False) -> Result:
        step: Callable[[], Sequence[Call]] = conversation.__next__
        while True:
            calls, value = await asyncio.to_thread(_take, step) if in_thread else _take(step)
            if calls is None:
                result: Result = value
                return result
            try:
                step = partial(conversation.send, await self._send_all(calls))
            except ServiceError as error:
                step = partial(conversation.throw, error)

    async def _send_all(self, calls: Sequence[Call]) -> list[httpx.Response]:
        if len(calls) == 1:
            return [await self._send(calls[0])]
        waiting, answers = enumerate(calls), {}

        async def work() -> None:
            for i, call in waiting:
                answers[i] = await self._send(call)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(IN_FLIGHT):
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [answers[i] for i in range(len(calls))]

    async def _send(self, call: Call) -> httpx.Response:
        request, attempt = call.request(self._http), 0
        while True:
            outcome: httpx.Response | httpx.HTTPError
            try:
                outcome = await self._http.send(request)
            except httpx.HTTPError as error:
                outcome = error
            if isinstance(outcome, httpx.Response) and outcome.status_code == 200:
                return without_request_body(outcome)
            await asyncio.sleep(pause_before_retry(request, outcome, attempt, self._retries))
            attempt += 1


def _take(step: Callable[[], Sequence[Call]]) -> tuple[Sequence[Call] | None, Any]:
    """Returns the next calls, or else the result: StopIteration cannot pass through a future."""
    try:
        return step(), None
    except StopIteration as end:
        return None, end.value
