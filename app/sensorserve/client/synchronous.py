"""The synchronous client."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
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
from sensorserve.client.rows import Caveat, as_batch, rows_to_check
from sensorserve.common.arrays import Float64Array
from sensorserve.inference.result import InferenceResult
from sensorserve.model.card import ModelCard


class Client:
    """Calls a sensorserve service. Threads may share one. `model=None` is the default model."""

    def __init__(
        self, url: str, api_key: str | None = None, *, timeout: float = 120, retries: int = 5
    ) -> None:
        """`timeout` is the seconds that one request may stall, and `retries` holds for each too."""
        self._http, self._retries = httpx.Client(**settings(url, api_key, timeout)), retries
        self._conversations = Conversations()

    def predict(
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
        """Predicts for any number of rows, all with one version.

        A pandas or Polars frame gives a frame, with each row's quality and flags. Anything else
        gives a [rows, outputs] array or, with `intervals`, three. `history` is the rows before.
        With `check_sensors`, the rows are taken to be consecutive.
        """
        return self._run(
            self._conversations.predict(
                rows, model, asset, intervals, version, history, check_sensors
            )
        )

    def describe(self, model: str | None = None, version: Version = None) -> Json:
        """Returns what GET /models/{name} says of the model."""
        return self._run(self._conversations.describe(model, version))

    def observe(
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
        """Stores a lab value with its row of readings, and returns the receipt.

        With None for `features`, it takes the readings that were recorded at `time`.
        """
        fields = {"asset": asset, "time": time, "id": id, "history": history}
        return self._run(self._conversations.observe(features, measured, model, fields))

    def observations(
        self,
        model: str | None = None,
        asset: str | None = None,
        *,
        start: Time = None,
        end: Time = None,
    ) -> list[Json]:
        """Returns the stored lab values, the newest first."""
        return self._run(self._conversations.observations(model, asset, start, end))

    def withdraw(self, id: str, model: str | None = None, *, reason: str | None = None) -> Json:
        """Withdraws a lab value, and returns it."""
        return self._run(self._conversations.withdraw(id, model, reason))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, conversation: Conversation[Result]) -> Result:
        try:
            calls = next(conversation)
            while True:
                try:
                    answers = self._send_all(calls)
                except ServiceError as error:
                    calls = conversation.throw(error)
                else:
                    calls = conversation.send(answers)
        except StopIteration as end:
            result: Result = end.value
            return result

    def _send_all(self, calls: Sequence[Call]) -> list[httpx.Response]:
        abandoned = Event()
        if len(calls) == 1:
            return [self._send(calls[0], abandoned)]
        with ThreadPoolExecutor(IN_FLIGHT, "sensorserve-client") as pool:
            try:
                return list(pool.map(self._send, calls, itertools.repeat(abandoned)))
            finally:
                abandoned.set()

    def _send(self, call: Call, abandoned: Event) -> httpx.Response:
        request, attempt = call.request(self._http), 0
        while True:
            outcome: httpx.Response | httpx.HTTPError
            try:
                outcome = self._http.send(request)
            except httpx.HTTPError as error:
                outcome = error
            if isinstance(outcome, httpx.Response) and outcome.status_code == 200:
                return without_request_body(outcome)
            if abandoned.wait(pause_before_retry(request, outcome, attempt, self._retries)):
                raise ServiceError("Another part of the call has failed.")
            attempt += 1


def scorer(
    client: Client, name: str, version: Version, asset: str | None, check_sensors: bool
) -> tuple[ModelCard, int, Callable[[Float64Array], InferenceResult]]:
    """Returns a version's card, the rows that an answer needs, and a function for whole results."""
    remote, caveat = client._run(client._conversations.find(name, version)), Caveat()
    checked = rows_to_check(name, remote.checked_rows, wanted=check_sensors)

    def score(readings: Float64Array) -> InferenceResult:
        batch = as_batch(readings, None, name, remote.card, checked)
        batch.has_flags = True
        result = client._run(
            client._conversations.score(remote, batch, asset, remote.has_intervals)
        )
        caveat.note(result.note)
        return result

    return remote.card, remote.card.window if checked is None else checked + 1, score
