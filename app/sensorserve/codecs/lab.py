"""Turns the body of a request that adds a lab value into an Observation.

Turns the body of a request that sets an asset's controls into a change of them.

Turns the body of a request that records predictions into Records.
"""

import codecs
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sensorserve.codecs.predict_json import NamedRow, Reading, Rows, in_order
from sensorserve.codecs.validation_errors import (
    bad_history,
    bad_reading,
    load_object,
    printable,
    struct_error,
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
from sensorserve.feedback.prediction_record import MAX_RECORDS, MOST_AHEAD, Record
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
    model_config = ConfigDict(extra="forbid")

    features: Annotated[list[Reading], Field(min_length=1)] | NamedRow | None = Field(
        default=None,
        description="The readings at the time of the sample. If absent, the recorded ones.",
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
    """Returns the observation, and whether the request gave its time.

    If the request has no `features`, nor has the observation.
    """
    fields = [*ObservationRequest.model_fields]
    document = load_object(body.removeprefix(codecs.BOM_UTF8), fields, _without_repeats, "time")
    inputs, outputs = ([column.name for column in side] for side in (card.inputs, card.outputs))
    if "features" not in document and document.get("history"):
        raise InvalidError(("history",), "misplaced", "history needs features")
    row = document.get("features", [None] * len(inputs))
    if isinstance(row, list) and len(row) == 1 and isinstance(row[0], list | dict):
        row = row[0]
    if fault := bad_reading(row, ("features",), rows_allowed=False) or bad_history(
        document.get("history")
    ):
        raise fault
    readings = in_order(row, inputs, ("features",))
    earlier = [
        in_order(r, inputs, ("history", i)) for i, r in enumerate(document.get("history") or ())
    ]
    time = None if document.get("time") is None else sample_time(document["time"], "time")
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key, whose first value would be acknowledged and lost."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidError((), "json_invalid", f"The body repeats the key {printable(key)!r}")
        found[key] = value
    return found


def sample_time(text: object, field: str) -> datetime:
    try:
        return checked_time(parse_time(text), (field,))
    except ValueError as error:
        raise InvalidError((field,), "datetime_parsing", f"{field} {error}") from None


def checked_time(time: datetime, place: Place) -> datetime:
    """Returns it in UTC. A mistyped year would stay the newest, and keep its pull, for good."""
    time = time.replace(tzinfo=time.tzinfo or UTC)
    if not _EARLIEST <= time <= datetime.now(UTC) + timedelta(days=1):
        raise InvalidError(
            place, "time_range", f"{place[-1]} is before 1900, or over a day from now"
        )
    return time.astimezone(UTC)


class ControlRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A field that is left out stays as it is, and null clears it."""

    asset: _Name | None = None
    limits: dict[str, Annotated[float, Meta(ge=0, le=1e30)] | None] | UnsetType | None = UNSET
    frozen: bool | UnsetType | None = UNSET
    reset: Annotated[bool | str | None, Meta(description="true, or a time")] | UnsetType = UNSET
    stale_after: _Duration | UnsetType = UNSET
    lab_delay: _Duration | UnsetType = UNSET
    check_sensors: bool | UnsetType | None = UNSET


def parse_controls(body: bytes, card: ModelCard) -> tuple[str, Callable[[Controls, int], Controls]]:
    """Returns the asset, and a function from its controls and the revision to the new controls."""
    try:
        request = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=ControlRequest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise struct_error(error) from None
    now, changes, outputs = datetime.now(UTC), dict[str, Any](), [c.name for c in card.outputs]
    for name in (request.limits or {}).keys() - outputs:
        raise unknown_key(("limits",), name, outputs, "output")
    if request.check_sensors is not UNSET:
        changes["check_sensors"] = request.check_sensors is not False
    if isinstance(request.reset, str):
        changes["reset"] = sample_time(request.reset, "reset")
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
    records: Annotated[list[Record], msgspec.Meta(min_length=1, max_length=MAX_RECORDS)]


_decode = msgspec.json.Decoder(RecordRequest).decode


def parse_records(body: bytes, model: Versions) -> list[Record]:
    """A record's names must be its version's. If that is gone, they are taken as they are."""
    try:
        records = _decode(body.removeprefix(codecs.BOM_UTF8)).records
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise struct_error(error) from None
    columns = {
        version: ([c.name for c in card.inputs], [c.name for c in card.outputs])
        for version, card in model.cards.items()
    }
    sentinels = sentinel_values(model.shown.card.missing_values)
    latest = datetime.now(UTC) + MOST_AHEAD
    for i, each in enumerate(records):
        each.time = checked_time(each.time, ("records", i, "time"))
        each.features = {k: None if v in sentinels else v for k, v in each.features.items()}
        if each.time > latest:
            message = "time is over five minutes from now. Check its zone"
            raise InvalidError(("records", i, "time"), "time_range", message)
        if (each.quality == "bad") == any(v is not None for v in each.predictions.values()):
            message = "A bad record has no values, and any other has some"
            raise InvalidError(("records", i, "predictions"), "value_error", message)
        if each.quality != "bad" and not (each.running and each.version):
            message = "A record with no version, or of a stopped unit, is bad"
            raise InvalidError(("records", i, "quality"), "value_error", message)
        if known := columns.get(each.version or ""):
            for field in ("features", "predictions", "lower", "upper"):
                names, noun = (known[0], "input") if field == "features" else (known[1], "output")
                for key in getattr(each, field).keys() - names:
                    raise unknown_key(("records", i, field), key, names, noun)
    return records
