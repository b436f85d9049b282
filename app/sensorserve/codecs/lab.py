"""Decodes the request bodies for lab values, their controls and the prediction log."""

import codecs
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sensorserve.codecs.predict_json import NamedRow, Reading, Rows, as_readings, ordered_row
from sensorserve.codecs.validation_errors import (
    decode_struct,
    history_error,
    load_object,
    printable,
    reading_error,
    unknown_key,
)
from sensorserve.common.durations import parse_duration
from sensorserve.common.missing import sentinel_values
from sensorserve.errors import InvalidError, Place
from sensorserve.feedback.observation import (
    MAX_NAME,
    Controls,
    Observation,
    pack_history,
    parse_time,
)
from sensorserve.feedback.prediction_record import MAX_CLOCK_SKEW, MAX_RECORDS, Record
from sensorserve.inference.request import DEFAULT_ASSET
from sensorserve.model.card import ModelCard
from sensorserve.registry.catalog import Versions

NAME_RULES: dict[str, Any] = {"max_length": MAX_NAME, "pattern": r"^[^\x00-\x1f\x7f]*$"}
Name = Annotated[str, Field(**NAME_RULES)]
_Measured = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_EARLIEST = datetime(1900, 1, 1, tzinfo=UTC)

_Name = Annotated[str, Meta(max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f]*\Z")]
_Duration = Annotated[str, Meta(max_length=40, description="Such as 4h or 3d")] | None


class ObservationRequest(BaseModel):
    """A lab value to add."""

    model_config = ConfigDict(extra="forbid")

    features: Annotated[list[Reading], Field(min_length=1)] | NamedRow | None = Field(
        default=None,
        description="The readings at the time of the sample. By default, from the prediction log.",
    )
    history: Rows | None = Field(default=None, description="The rows before those, oldest first")
    measured: dict[str, _Measured] = Field(min_length=1, description="Any of the outputs, by name")
    time: datetime | None = Field(
        default=None, description="Of the sample; by default now. Without a zone it is UTC."
    )
    asset: Name | None = Field(default=None, description="If absent or empty, `default`")
    id: Annotated[Name, Field(min_length=1)] | None = Field(
        default=None, description="A repeated one counts once"
    )


def parse_observation(body: bytes, card: ModelCard) -> tuple[Observation, bool]:
    """Returns the lab value, whose `features` may be empty, and whether its time was given."""
    fields = [*ObservationRequest.model_fields]
    document = load_object(body.removeprefix(codecs.BOM_UTF8), fields, _without_repeats, "time")
    inputs, outputs = ([column.name for column in side] for side in (card.inputs, card.outputs))
    if "features" not in document and document.get("history"):
        raise InvalidError(("history",), "misplaced", "history needs features")
    row = document.get("features", [None] * len(inputs))
    if isinstance(row, list) and len(row) == 1 and isinstance(row[0], list | dict):
        row = row[0]
    history = document.get("history")
    if fault := reading_error(row, ("features",)) or history_error(history):
        raise fault
    readings = ordered_row(row, inputs, ("features",))
    earlier = [ordered_row(past, inputs, ("history", i)) for i, past in enumerate(history or ())]
    for i, values in enumerate([readings, *earlier]):
        as_readings(values, card.inputs, ("history", i - 1) if i else ("features",))
    time = None if document.get("time") is None else _parse_time(document["time"], "time")
    try:
        request = ObservationRequest.model_validate(document | {"features": readings, "time": time})
    except ValidationError as error:
        first = error.errors()[0]
        place = tuple(printable(str(part)) for part in first["loc"])
        raise InvalidError(place, first["type"], first["msg"]) from None
    sentinels = sentinel_values(card.missing_values)
    for name, value in request.measured.items():
        if name not in outputs:
            raise unknown_key(("measured",), name, outputs, "output")
        if value in sentinels:
            raise InvalidError(("measured", name), "sentinel", "For this model it means no value")
    observation = Observation(
        id=request.id or uuid.uuid4().hex,
        asset=request.asset or DEFAULT_ASSET,
        time=time or datetime.now(UTC),
        features={
            name: None if value in sentinels else value
            for name, value in zip(inputs, readings, strict=True)
            if "features" in document
        },
        measured=request.measured,
        units={column.name: column.unit for column in card.inputs + card.outputs if column.unit},
        history=pack_history(inputs, [[None if v in sentinels else v for v in r] for r in earlier]),
    )
    return observation, time is not None


class ControlRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A change to an asset's controls. A field that is left out stays, and null clears it."""

    asset: _Name | None = None
    limits: dict[str, Annotated[float, Meta(ge=0, le=1e30)] | None] | UnsetType | None = UNSET
    frozen: bool | UnsetType | None = UNSET
    reset: Annotated[bool | str | None, Meta(description="true, or a time")] | UnsetType = UNSET
    stale_after: _Duration | UnsetType = UNSET
    lab_delay: _Duration | UnsetType = UNSET
    check_sensors: bool | UnsetType | None = UNSET


def parse_controls(body: bytes, card: ModelCard) -> tuple[str, Callable[[Controls, int], Controls]]:
    """Returns the asset, and a function from its controls and the revision to the new controls."""
    request = decode_struct(body, ControlRequest)
    now, changes, outputs = datetime.now(UTC), dict[str, Any](), [c.name for c in card.outputs]
    for name in (request.limits or {}).keys() - outputs:
        raise unknown_key(("limits",), name, outputs, "output")
    if request.check_sensors is not UNSET:
        changes["check_sensors"] = request.check_sensors is not False
    if isinstance(request.reset, str):
        changes["reset"] = _parse_time(request.reset, "reset")
    elif request.reset is not UNSET:
        changes["reset"] = now if request.reset else None
    for field in ("stale_after", "lab_delay"):
        if (text := getattr(request, field)) is not UNSET:
            try:
                changes[field] = None if text is None else parse_duration(text)
            except ValueError as error:
                raise InvalidError((field,), "duration", f"{field}: {error}") from None
    if changes.get("stale_after") == 0:
        raise InvalidError(("stale_after",), "duration", "stale_after must be more than 0")

    def change(old: Controls, revision: int) -> Controls:
        if request.frozen is True and old.frozen is None:
            old = replace(old, frozen=now, frozen_revision=revision)
        elif request.frozen in (False, None):
            old = replace(old, frozen=None, frozen_revision=None)
        if request.limits is not UNSET:
            merged = {} if request.limits is None else old.limits | request.limits
            old = replace(old, limits={k: v for k, v in merged.items() if v is not None})
        return replace(old, **changes)

    return request.asset or DEFAULT_ASSET, change


class RecordRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Served predictions to add to the prediction log."""

    records: Annotated[list[Record], Meta(min_length=1, max_length=MAX_RECORDS)]


def parse_records(body: bytes, model: Versions) -> list[Record]:
    """Returns the checked records. Their names must be their version's, if that still exists."""
    records = decode_struct(body, RecordRequest).records
    columns = {
        version: {"input": [c.name for c in card.inputs], "output": [c.name for c in card.outputs]}
        for version, card in model.cards.items()
    }
    sentinels = sentinel_values(model.described.card.missing_values)
    latest = datetime.now(UTC) + MAX_CLOCK_SKEW
    for i, record in enumerate(records):
        record.time = _checked_time(record.time, ("records", i, "time"))
        record.features = {k: None if v in sentinels else v for k, v in record.features.items()}
        if record.time > latest:
            message = "time is over five minutes from now. Check its zone"
            raise InvalidError(("records", i, "time"), "time_range", message)
        if (record.quality == "bad") == any(v is not None for v in record.predictions.values()):
            message = "A bad record must have no predictions, and any other at least one"
            raise InvalidError(("records", i, "predictions"), "value_error", message)
        if record.quality != "bad" and not (record.running and record.version):
            message = "A record with no version, or of a stopped unit, must be bad"
            raise InvalidError(("records", i, "quality"), "value_error", message)
        if names := columns.get(record.version or ""):
            for field in ("features", "predictions", "lower", "upper"):
                side = "input" if field == "features" else "output"
                for key in getattr(record, field).keys() - names[side]:
                    raise unknown_key(("records", i, field), key, names[side], side)
    return records


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key, whose first value would be acknowledged and lost."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise InvalidError((), "json_invalid", f"The body repeats the key {printable(key)!r}")
        values[key] = value
    return values


def _parse_time(text: object, field: str) -> datetime:
    try:
        return _checked_time(parse_time(text), (field,))
    except ValueError as error:
        raise InvalidError((field,), "datetime_parsing", f"{field} {error}") from None


def _checked_time(time: datetime, place: Place) -> datetime:
    """Returns the time in UTC. A mistyped year would make a value the newest for good."""
    time = time.replace(tzinfo=time.tzinfo or UTC)
    if not _EARLIEST <= time <= datetime.now(UTC) + timedelta(days=1):
        message = f"{place[-1]} is before 1900, or over a day from now"
        raise InvalidError(place, "time_range", message)
    return time.astimezone(UTC)
