"""What the client says to the service, written once for the synchronous and the async client."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np

from sensorserve.client import open_inference as tensors
from sensorserve.client.calls import Call, Conversation, json_body, understood
from sensorserve.client.errors import InvalidRequestError, NotFoundError
from sensorserve.client.rows import Batch, Caveat, as_batch, is_of, rows_to_check
from sensorserve.common.arrays import Float64Array
from sensorserve.inference.result import InferenceResult
from sensorserve.model.card import MAX_WINDOW, Column, ModelCard

_FRESH_SECONDS = 1  # How long a model's description is used before it is asked for again.
_PART_BYTES = 4 * 2**20  # With less, the cost of each request shows.
_PAGE_ROWS = 1000

Json = dict[str, Any]
Version = int | str | None
Time = datetime | str | None


@dataclass(frozen=True)
class RemoteModel:
    """One version on the service. Calls name it, so that no batch is scored by two."""

    name: str
    version: str
    card: ModelCard
    has_intervals: bool
    history_rows: int  # As many as it, or its shadow, can use.
    checked_rows: int | None  # As many as its sensor checks use, if it has any.
    max_rows: int
    max_bytes: int
    asked_at: float

    @property
    def route(self) -> str:
        return route_of(self.name)


class Conversations:
    def __init__(self) -> None:
        self._known: dict[tuple[str | None, Version], RemoteModel] = {}
        self._part_bytes = _PART_BYTES
        self._caveat = Caveat()

    def describe(self, model: str | None, version: Version) -> Conversation[Json]:
        if model is None:
            listing = yield from json_answer(Call("GET", "/models"), "default")
            if (model := listing["default"]) is None:
                names = ", ".join(each["name"] for each in listing["models"])
                raise NotFoundError(f"The service has no default. Give `model`, one of {names}.")
        route = route_of(model)
        route += "" if version is None else f"/versions/{_escaped(version)}"
        return (yield from json_answer(Call("GET", route), "limits"))

    def find(self, model: str | None, version: Version) -> Conversation[RemoteModel]:
        now, known = time.monotonic(), self._known.get((model, version))
        if known and now - known.asked_at < _FRESH_SECONDS:
            return known
        info = yield from self.describe(model, version)
        if version is None and info["release"] and info["release"]["live"] is None:
            raise NotFoundError(
                f"{info['name']} has no version in service. Promote or name one of "
                f"{', '.join(info['versions'])}."
            )
        inputs, outputs = (
            [Column(name=c["name"], unit=c["unit"], mean=0, scale=1) for c in info[side]]
            for side in ("inputs", "outputs")
        )
        shared = {key: info[key] for key in ("missing_values", "window", "period")}
        card, limits = ModelCard(inputs=inputs, outputs=outputs, **shared), info["limits"]
        shadow = (info["release"] or {}).get("shadow") or info
        back = max(card.window - 1, min(shadow["window"] - 1, limits["rows"] // 2))
        found = self._known[model, version] = RemoteModel(
            *(info["name"], info["version"], card, info["intervals"], back),
            (info.get("sensor_checks") or {}).get("history"),
            *(limits["rows"], limits["body_bytes"], now),
        )
        return found

    def predict(
        self,
        rows: Any,
        model: str | None,
        asset: str | None,
        intervals: bool,
        version: Version,
        history: Any,
        check_sensors: bool,
    ) -> Conversation[Any]:
        for is_last in (False, True):
            remote = yield from self.find(model, version)
            checked = rows_to_check(remote.name, remote.checked_rows, wanted=check_sensors)
            batch = as_batch(rows, history, remote.name, remote.card, checked)
            try:
                result = yield from self.score(remote, batch, asset, intervals)
                break
            except NotFoundError:  # It was deleted meanwhile, so another may be in service.
                self._known.pop((model, version), None)
                if is_last or version is not None:
                    raise
        self._caveat.note(result.note)
        return batch.answer(result, self._caveat)

    def score(
        self, remote: RemoteModel, batch: Batch, asset: str | None, intervals: bool
    ) -> Conversation[InferenceResult]:
        if not batch.count:
            return batch.no_result(intervals=intervals)
        if not isinstance(asset, str | None):
            raise InvalidRequestError(f"`asset` must be text, not {type(asset).__name__}.")
        outputs = ["predictions", "quality", *["flags"] * batch.has_flags]
        outputs += ["lower", "upper"] * intervals
        path = f"/v2{remote.route}/versions/{remote.version}/infer"
        while True:
            room = min(remote.max_bytes, self._part_bytes) - tensors.JSON_BYTES
            rows = min(remote.max_rows, room // (8 * len(remote.card.inputs)))
            back = max(batch.card.window - 1, min(remote.history_rows, rows // 2))
            parts = [*batch.parts(max(1, rows - back), back)]
            try:
                answers = yield [
                    Call(
                        "POST",
                        path,
                        partial(tensors.encode, part, outputs, asset, batch.check_sensors),
                    )
                    for part in parts
                ]
                break
            except InvalidRequestError as error:  # A proxy may have a lower limit.
                largest = max((readings for _, readings in parts), key=len)
                if error.status != 413 or len(largest) == 1:
                    raise
                self._part_bytes = min(self._part_bytes, largest.nbytes + tensors.JSON_BYTES) // 2
        return InferenceResult.joined([*map(tensors.decode, answers)], len(remote.card.inputs))

    def observe(
        self, features: Any, measured: Mapping[str, float], model: str | None, fields: Json
    ) -> Conversation[Json]:
        remote = yield from self.find(model, None)
        names = [column.name for column in remote.card.inputs]

        def named(readings: Float64Array, what: str) -> list[Json]:
            if np.isinf(readings).any():
                raise InvalidRequestError(f"`{what}` holds an infinite reading.")
            return [dict(zip(names, row, strict=True)) for row in readings.tolist()]

        if not isinstance(measured, Mapping) and not is_of(measured, "pandas", "Series"):
            raise InvalidRequestError("`measured` must be a dict of values, by output.")
        if features is not None:
            batch = as_batch(features, fields["history"], remote.name, remote.card)
            if batch.count != 1:
                raise InvalidRequestError(
                    f"An observation has one row of readings, not {batch.count}."
                )
            ((earlier, readings),) = batch.parts(1, MAX_WINDOW)
            (fields["features"],) = named(readings, "features")
            fields["history"] = None if earlier is None else named(earlier, "history") or None
            fields["time"] = batch.time if fields["time"] is None else fields["time"]
        # With an id, a retry cannot store it twice.
        fields["id"] = uuid.uuid4().hex if fields["id"] is None else fields["id"]
        fields |= {"measured": dict(measured), "time": _iso(fields["time"])}
        call = Call("POST", f"{remote.route}/observations", json_body(fields))
        return (yield from json_answer(call, "id"))

    def observations(
        self, model: str | None, asset: str | None, start: Time, end: Time
    ) -> Conversation[list[Json]]:
        remote, found = (yield from self.find(model, None)), []
        query = {"asset": asset, "from": _iso(start), "to": _iso(end), "limit": str(_PAGE_ROWS)}
        while True:
            given = {key: value for key, value in query.items() if value is not None}
            page = yield from json_answer(
                Call("GET", f"{remote.route}/observations", query=given), "next"
            )
            found += page["observations"]
            if page["next"] is None:
                return found
            query["after"] = page["next"]

    def withdraw(self, key: str, model: str | None, reason: str | None) -> Conversation[Json]:
        remote = yield from self.find(model, None)
        query = {"reason": reason} if reason else {}
        call = Call("DELETE", f"{remote.route}/observations/{_escaped(key)}", query=query)
        return (yield from json_answer(call, "id"))


def route_of(model: str) -> str:
    return f"/models/{_escaped(model)}"


def json_answer(call: Call, expected_key: str) -> Conversation[Json]:
    (response,) = yield [call]
    with understood(response):
        document: Json = response.json()
        document[expected_key]
    return document


def _escaped(part: object) -> str:
    if not (text := str(part)):
        raise InvalidRequestError("A model's name, a version or an id cannot be empty.")
    return quote(text, safe="").replace(".", "%2E")


def _iso(moment: Time) -> str | None:
    return moment.isoformat() if isinstance(moment, datetime) else moment
