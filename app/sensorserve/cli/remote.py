"""Scores readings with a running service."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx
import numpy as np
import orjson
from numpy.typing import NDArray

from sensorserve.errors import SensorserveError
from sensorserve.model.card import Column, ModelCard
from sensorserve.model.result import FLAG_CODES, QUALITIES, InferenceResult

_VALUES_PER_REQUEST = 50_000
_CODES = {name: code for code, name in FLAG_CODES.items()}


class _RequestTooLargeError(SensorserveError):
    """The request is over one of the service's limits."""


@contextmanager
def connect(url: str, name: str, version: int | None, asset: str | None) -> Iterator["Remote"]:
    key = os.environ.get("SENSORSERVE_API_KEY")
    headers = {"X-API-Key": key} if key else {}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=120) as client:
            yield Remote(client, name, version, asset)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SensorserveError(f"No answer from {url}: {error or type(error).__name__}") from error


class Remote:
    """Calls a model on a running service, pinned to one version so no file is scored by two."""

    def __init__(
        self, client: httpx.Client, name: str, version: int | None, asset: str | None
    ) -> None:
        self._client, self._asset = client, asset
        route = f"/models/{quote(name, safe='')}"
        info = self._request("GET", route if version is None else f"{route}/versions/{version}")
        try:
            inputs, outputs = (
                [Column(name=c["name"], unit=c["unit"], mean=0, scale=1) for c in info[side]]
                for side in ("inputs", "outputs")
            )
            self.card = ModelCard(
                inputs=inputs,
                outputs=outputs,
                missing_values=info["missing_values"],
                window=info.get("window", 1),
                period=info.get("period"),
            )
            self._intervals = info["intervals"]
            self._route = f"{route}/versions/{info['version']}/predict"
        except (KeyError, TypeError) as error:
            raise SensorserveError(f"{client.base_url} is not a sensorserve service.") from error
        self._batch_rows = max(1, _VALUES_PER_REQUEST // len(inputs))

    def predict_with_intervals(self, readings: NDArray[np.float64]) -> InferenceResult:
        replies, first = [], 0
        flags = np.zeros((len(readings), len(self.card.inputs) + 1), np.uint8)
        places = {name: i for i, name in enumerate([*(c.name for c in self.card.inputs), None])}
        while len(part := readings[first : first + self._batch_rows]):
            try:
                body = {"features": part, "intervals": self._intervals, "asset": self._asset}
                if self.card.window > 1:
                    body["history"] = readings[max(0, first + 1 - self.card.window) : first]
                replies.append(self._request("POST", self._route, body))
            except _RequestTooLargeError:
                if len(part) == 1:
                    raise
                self._batch_rows = len(part) // 2
                continue
            for flag in replies[-1]["flags"]:
                flags[first + flag["row"], places[flag["input"]]] = _CODES[flag["code"]]
            first += len(part)

        def joined(key: str) -> NDArray[np.float32]:
            return np.concatenate([np.array(reply[key], np.float32) for reply in replies])

        quality = [QUALITIES.index(quality) for reply in replies for quality in reply["quality"]]
        result = InferenceResult(joined("predictions"), np.array(quality, np.uint8), flags[:, :-1])
        result.short = flags[:, -1] > 0
        if self._intervals:
            result.lower, result.upper = joined("lower"), joined("upper")
        return result

    def _request(self, method: str, route: str, body: object = None) -> Any:
        content = None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        response = self._client.request(method, route, content=content)
        status = response.status_code
        try:
            reply = orjson.loads(response.content)
        except orjson.JSONDecodeError:
            reply = None
        if status == 200 and reply is not None:
            return reply
        detail = (
            reply.get("detail") if isinstance(reply, dict) else "It is not sensorserve's reply."
        )
        too_large = status == 413 or (status == 422 and b'"too_long"' in response.content)
        kind = _RequestTooLargeError if too_large else SensorserveError
        raise kind(f"{response.url.copy_with(userinfo=b'')} answered {status}: {detail}")
