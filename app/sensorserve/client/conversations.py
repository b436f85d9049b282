"""Every exchange with the service, written once and without I/O.

Each method of `Conversations` returns a generator of calls, for a client's `run`. The clients offer
the first five as their own methods. The stream and `sensorserve predict` also use the others.
"""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from time import monotonic
from typing import Any, Literal
from urllib.parse import quote

import msgspec
import numpy as np
import orjson

from sensorserve.client.batch import Batch, Warnings
from sensorserve.client.calls import Call, Conversation, json_body, parsing
from sensorserve.client.errors import InvalidRequestError, NotFoundError
from sensorserve.client.open_inference import MAX_JSON_BYTES, decode, encode
from sensorserve.client.rows import as_batch, may_have_times
from sensorserve.client.sample import Time, sample_readings
from sensorserve.client.values import is_instance, keeping_text
from sensorserve.common.arrays import Float64Array
from sensorserve.common.zones import ZONE_HEADER
from sensorserve.inference.result import InferenceResult
from sensorserve.model.card import ModelCard
from sensorserve.model.categories import label_text

_CACHE_SECONDS = 1  # How long a model's description is used before it is fetched again.
# Together, the parts in flight must fit the limits on work and results, and the usual timeout.
_PARTS_IN_LIMIT = 10
_PART_BYTES = 4 * 2**20  # With smaller parts, the overhead of each request shows.
_PAGE_ROWS = 1000
_COLUMN_FIELDS = "name", "unit", "min", "max", "type", "labels", "holds", "missing_values", "steady"
_CARD_FIELDS = (
    *("missing_values", "window", "period", "fill_missing", "output_dtype"),
    *("average", "lab_delay", "time_zone", "running_when"),
)

Json = dict[str, Any]
Version = int | str | None


@dataclass(frozen=True, kw_only=True)
class RemoteModel:
    """One version on the service. Each call names it, so that one version scores a whole batch."""

    name: str
    version: str
    card: ModelCard  # It has the columns and their types, but no scaling, checks or accuracy.
    has_intervals: bool
    history_rows: int  # How many earlier rows it or its shadow can use.
    checked_rows: int | None  # How many it uses with the sensor checks, if it has them.
    repeat_limits: Mapping[str, int]  # More equal readings in a row are a frozen sensor.
    max_rows: int  # The service's limits on one request.
    max_answers: int
    max_bytes: int

    def rows_back(self, *, checked: bool) -> int:
        """Returns how many earlier rows a prediction needs, with the sensor checks or without."""
        return self.checked_rows if checked and self.checked_rows else self.card.window - 1


class Conversations:
    """Builds the calls for each task, and caches the models' descriptions between tasks."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str | None, Version], tuple[float, RemoteModel]] = {}
        self._proxy_bytes = math.inf  # It is lowered when a proxy refuses a request's size.
        self.warnings = Warnings()

    def predict(
        self,
        rows: Any,
        model: str | None = None,
        asset: Any = None,
        intervals: bool = False,
        *,
        asset_column: Any = None,
        version: Version = None,
        history: Any = None,
        check_sensors: bool = False,
    ) -> Conversation[Any]:
        """Predicts for any number of rows, all with one version.

        A pandas or Polars frame gives a frame, with each row's quality and flags. Anything else
        gives a [rows, outputs] array or, with `intervals`, three. `history` is the rows before.
        With `check_sensors`, the rows are taken to be consecutive.

        [windows, rows, inputs] gives one answer for each window. `asset` is one name, or one for
        each row or window. `asset_column` names the column that has them, or is False if a frame
        that seems to hold several assets has only one.
        """
        sole_asset = asset if isinstance(asset, str) else None
        for is_retry in (False, True):
            remote = yield from self.find(model, version)
            rows_back = remote.rows_back(checked=check_sensors)
            batch = as_batch(rows, history, remote.card, rows_back, asset, asset_column)
            try:
                result = yield from self.score(remote, batch, sole_asset, intervals, check_sensors)
                break
            except NotFoundError:  # The version has been deleted, so another may be live now.
                self._cache.pop((model, version), None)
                if is_retry or version is not None:
                    raise
        self.warnings.log_note(result.note)
        return batch.answer(remote.name, result, self.warnings)

    def describe(self, model: str | None = None, version: Version = None) -> Conversation[Json]:
        """Returns what GET /models/{name} says of the model."""
        if model is None:
            listing = yield from _json_reply(Call("GET", "/models"), "default")
            if (model := listing["default"]) is None:
                names = ", ".join(entry["name"] for entry in listing["models"])
                raise NotFoundError(f"The service has no default. Give `model`, one of {names}.")
        path = _path(model) if version is None else _path(model, "versions", version)
        return (yield from _json_reply(Call("GET", path), "limits"))

    def observe(
        self,
        features: Any,
        measured: Mapping[str, float | str],
        model: str | None = None,
        asset: str | None = None,
        *,
        time: Time = None,
        id: str | None = None,
        history: Any = None,
        asset_column: Any = None,
    ) -> Conversation[Json]:
        """Stores a lab value with its row of readings, and returns the receipt.

        `features` may be a frame with times, whose row at `time` less the model's lab delay is
        taken, with the rows before it. With None, they are taken from the prediction log. Times
        without a zone are in the service's or the model's, and are refused if neither has one.
        """
        remote = yield from self.find(model)
        if not isinstance(measured, Mapping) and not is_instance(measured, "pandas", "Series"):
            raise InvalidRequestError("`measured` must be a dict of values, by output.")
        values: Json = dict(measured.items())
        for column in remote.card.outputs:
            if column.labels and column.name in values:
                value = values[column.name]
                values[column.name] = column.shown(column.index_of(value)) or label_text(value)
        body: Json = {"asset": asset, "measured": values, "history": history}
        if features is not None:
            card = keeping_text(remote.card)
            zone = (yield from self.local_zone(remote.name)) if may_have_times(features) else None
            sample = sample_readings(features, history, card, time, zone, asset, asset_column)
            (body["features"],) = _named_rows(sample.rows[-1:], card, "features")
            earlier = _named_rows(sample.rows[:-1], card, "history")
            body["history"] = earlier or None
            if card.average and not sample.is_alone:  # A long history is smaller without its names.
                body["history"] = [[*row.values()] for row in earlier]
            body["asset"], time = sample.asset, sample.time
        # With an id, a retry cannot store the value twice.
        body |= {"time": _iso(time), "id": uuid.uuid4().hex if id is None else id}
        call = Call("POST", _path(remote.name, "observations"), json_body(body))
        return (yield from _json_reply(call, "id"))

    def observations(
        self,
        model: str | None = None,
        asset: str | None = None,
        *,
        start: Time = None,
        end: Time = None,
    ) -> Conversation[list[Json]]:
        """Returns the stored lab values, the newest first."""
        remote = yield from self.find(model)
        filters = {"asset": asset, "from": _iso(start), "to": _iso(end)}
        return (yield from self.listing(remote.name, "observations", filters))

    def withdraw(
        self, id: str, model: str | None = None, *, reason: str | None = None
    ) -> Conversation[Json]:
        """Withdraws a lab value, and returns it."""
        remote = yield from self.find(model)
        query = {"reason": reason} if reason else {}
        call = Call("DELETE", _path(remote.name, "observations", id), query=query)
        return (yield from _json_reply(call, "id"))

    def find(self, model: str | None, version: Version = None) -> Conversation[RemoteModel]:
        """Returns the version named, or else the live one, as it was at most a second ago."""
        now, cached = monotonic(), self._cache.get((model, version))
        if cached and now < cached[0]:
            return cached[1]
        description = yield from self.describe(model, version)
        if version is None and description["release"] and description["release"]["live"] is None:
            raise NotFoundError(
                f"{description['name']} has no live version. Promote or name one of "
                f"{', '.join(description['versions'])}."
            )
        remote = _remote_model(description)
        self._cache[model, version] = now + _CACHE_SECONDS, remote
        return remote

    def local_zone(self, model: str) -> Conversation[str | None]:
        """Returns the zone in which the service reads this model's times that have none."""
        (response,) = yield [Call("GET", _path(model, "observations"), query={"limit": "1"})]
        zone: str | None = response.headers.get(ZONE_HEADER)
        return zone

    def score(
        self,
        remote: RemoteModel,
        batch: Batch,
        asset: str | None,
        intervals: bool,
        check_sensors: bool,
        *,
        frozen: bool = True,
    ) -> Conversation[InferenceResult]:
        """Sends a batch in parts that fit the service's limits, and returns the joined result.

        Without `frozen`, the sensor checks leave that fault to the caller.
        """
        width = len(remote.card.inputs)
        if not batch.row_count:
            lacks_checks = check_sensors and remote.checked_rows is None
            if not lacks_checks and (remote.has_intervals or not intervals):
                return batch.join([], intervals=intervals)
            # Only the service refuses an option, and it takes no empty request: send a blank row.
            batch = Batch(remote.card, [(None, np.full((1, width), np.nan))], 0, np.arange(0))
        outputs = ["predictions", "quality"]
        outputs += ["flags"] * batch.with_flags + ["lower", "upper"] * intervals
        path = "/v2" + _path(remote.name, "versions", remote.version, "infer")
        body = partial(
            encode, outputs=outputs, asset=asset, check_sensors=check_sensors, frozen=frozen
        )
        # A part has room for as many rows as its history, which it must repeat.
        part_bytes = min(remote.max_bytes, max(_PART_BYTES, 2 * batch.rows_back * 8 * width))
        max_answers = max(1, remote.max_answers // _PARTS_IN_LIMIT)
        while True:
            tensor_bytes = int(min(part_bytes, self._proxy_bytes)) - MAX_JSON_BYTES
            max_rows = min(remote.max_rows, tensor_bytes // (8 * width))
            history_rows = max(batch.rows_back, min(remote.history_rows, max_rows // 2))
            parts = [*batch.parts(remote.max_rows, history_rows, tensor_bytes, max_answers)]
            try:
                responses = yield [Call("POST", path, partial(body, part)) for part in parts]
                return batch.join([*map(decode, responses)], intervals=intervals)
            except InvalidRequestError as error:  # A proxy may have a lower limit on size.
                divisible = [runs for runs, _ in parts if len(runs.readings) > 1]
                if error.status != 413 or not divisible:
                    raise
                largest = max(runs.history.nbytes + runs.readings.nbytes for runs in divisible)
                self._proxy_bytes = (
                    min(self._proxy_bytes, part_bytes, largest + MAX_JSON_BYTES) // 2
                )

    def listing(
        self,
        model: str,
        route: Literal["observations", "predictions"],
        filters: Mapping[str, str | None],
        limit: float = math.inf,
    ) -> Conversation[list[Json]]:
        """Returns the newest lab values, or records of the prediction log, up to the limit."""
        query, entries = {k: v for k, v in filters.items() if v is not None}, list[Json]()
        while True:
            query["limit"] = str(min(limit - len(entries), _PAGE_ROWS))
            page = yield from _json_reply(Call("GET", _path(model, route), query=query), "next")
            entries += page["records" if route == "predictions" else route]
            if page["next"] is None or len(entries) >= limit:
                return entries
            query["after"] = page["next"]

    def latest_records(self, model: str) -> Conversation[Json]:
        """Returns the page of the prediction log that has each asset's newest record."""
        call = Call("GET", _path(model, "predictions"), query={"latest": "true"})
        return (yield from _json_reply(call, "records"))

    def add_records(self, model: str, records: Sequence[bytes]) -> Conversation[Json]:
        """Adds records, each already encoded as JSON, to the prediction log."""
        body = json_body({"records": [*map(orjson.Fragment, records)]})
        return (yield from _json_reply(Call("POST", _path(model, "predictions"), body), "stored"))


def _remote_model(description: Json) -> RemoteModel:
    fields = {key: description[key] for key in _CARD_FIELDS if key in description}
    for side in ("inputs", "outputs"):
        fields[side] = [
            {key: column[key] for key in _COLUMN_FIELDS if key in column} | {"mean": 0, "scale": 1}
            for column in description[side]
        ]
    card, limits = msgspec.convert(fields, ModelCard), description["limits"]
    shadow = (description["release"] or {}).get("shadow") or description
    return RemoteModel(
        name=description["name"],
        version=description["version"],
        card=card,
        has_intervals=description["intervals"],
        history_rows=max(card.window - 1, min(shadow["window"] - 1, limits["rows"] // 2)),
        checked_rows=(description.get("sensor_checks") or {}).get("history"),
        repeat_limits=(description.get("sensor_checks") or {}).get("repeats", {}),
        max_rows=limits["rows"],
        max_answers=limits["answers"],
        max_bytes=limits["body_bytes"],
    )


def _named_rows(readings: Float64Array, card: ModelCard, argument: str) -> list[Json]:
    if np.isinf(readings).any():
        raise InvalidRequestError(f"`{argument}` holds an infinite reading.")
    return [
        {column.name: column.shown(value) for column, value in zip(card.inputs, row, strict=True)}
        for row in readings.tolist()
    ]


def _json_reply(call: Call, expected_key: str) -> Conversation[Json]:
    """Makes one call. A reply without the expected key did not come from sensorserve."""
    (response,) = yield [call]
    with parsing(response):
        document: Json = response.json()
        document[expected_key]
    return document


def _path(*segments: object) -> str:
    """Returns the path under /models, with each segment escaped so that it stays one."""
    texts = [quote(str(segment), safe="").replace(".", "%2E") for segment in segments]
    if not all(texts):
        raise InvalidRequestError("A model's name, a version or an id cannot be empty.")
    return "/".join(["/models", *texts])


def _iso(moment: Time) -> str | None:
    return moment.isoformat() if isinstance(moment, date) else moment
