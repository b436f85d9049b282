"""Decodes the request bodies for lab values and the prediction log."""

import codecs
import math
import uuid
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError

from sensorserve.codecs.json_rows import NamedRow, Reading, Rows, as_readings, ordered_row
from sensorserve.codecs.validation_errors import (
    decode_struct,
    history_error,
    load_object,
    printable,
    reading_error,
    unknown_key,
)
from sensorserve.common.missing import sentinel_values
from sensorserve.common.zones import ZONE_REMEDIES, in_zone
from sensorserve.errors import InvalidError, Place
from sensorserve.feedback.observation import (
    MAX_NAME,
    Observation,
    Value,
    pack_history,
    parse_iso,
    parse_time,
)
from sensorserve.feedback.prediction_record import MAX_CLOCK_SKEW, MAX_RECORDS, Record, Values
from sensorserve.inference.request import DEFAULT_ASSET
from sensorserve.model.card import MAX_WHOLE, Column, ModelCard
from sensorserve.model.categories import MAX_LABEL_LENGTH, label_text
from sensorserve.registry.catalog import Versions

NAME_RULES: dict[str, Any] = {"max_length": MAX_NAME, "pattern": r"^[^\x00-\x1f\x7f]*$"}
Name = Annotated[str, Field(**NAME_RULES)]
_Measured = SkipValidation[float | str | bool]  # Its column decides what it may be.
_Sentinels = Mapping[str, list[float]]  # By column.
_LISTED_LABELS = 20
_TRUTH = 0, 1  # What a column of truth values holds.
_EARLIEST = datetime(1900, 1, 1, tzinfo=UTC)


class ObservationRequest(BaseModel):
    """A lab value to add."""

    model_config = ConfigDict(extra="forbid")

    features: Annotated[list[Reading], Field(min_length=1)] | NamedRow | None = Field(
        default=None,
        description="The readings at the time of the sample. By default, from the prediction log.",
    )
    history: Rows | None = Field(
        default=None,
        description="The rows before those, oldest first. Without it, a model that averages takes "
        "the readings for means.",
    )
    measured: dict[str, _Measured] = Field(min_length=1, description="Any of the outputs, by name")
    time: datetime | None = Field(
        default=None,
        description="Of the sample; by default now. Without a zone it is in SENSORSERVE_TIME_ZONE, "
        "or else in the model's zone. With neither, it is refused.",
    )
    asset: Name | None = Field(default=None, description="If absent or empty, `default`")
    id: Annotated[Name, Field(min_length=1)] | None = Field(
        default=None, description="A repeated one counts once"
    )


def parse_observation(body: bytes, card: ModelCard, zone: str | None) -> tuple[Observation, bool]:
    """Returns the lab value, whose `features` may be empty, and whether its time was given."""
    fields = [*ObservationRequest.model_fields]
    document = load_object(body.removeprefix(codecs.BOM_UTF8), fields, _without_repeats, "time")
    inputs = [column.name for column in card.inputs]
    if "features" not in document and document.get("history"):
        raise InvalidError(("history",), "misplaced", "history needs features")
    row = document.get("features", [None] * len(inputs))
    if isinstance(row, list) and len(row) == 1 and isinstance(row[0], list | dict):
        row = row[0]
    history = document.get("history")
    if fault := reading_error(row, ("features",)) or history_error(history):
        raise fault
    stored_row = partial(_stored_row, card.inputs, _sentinels(card, card.inputs))
    readings = stored_row(row, ("features",))
    earlier = [stored_row(past, ("history", i)) for i, past in enumerate(history or ())]
    time = None if document.get("time") is None else _sample_time(document["time"], zone)
    try:
        checked = {"features": None, "history": None, "time": time}
        request = ObservationRequest.model_validate(document | checked)
    except ValidationError as error:
        first = error.errors()[0]
        place = tuple(printable(str(part)) for part in first["loc"])
        raise InvalidError(place, first["type"], first["msg"]) from None
    outputs, measured = {column.name: column for column in card.outputs}, {}
    for name, value in request.measured.items():
        if name not in outputs:
            raise unknown_key(("measured",), name, [*outputs], "output")
        if outputs[name].probability:
            message = f"{name} is a probability, which cannot be measured. Give the class"
            raise InvalidError(("measured", name), "not_measured", message)
        measured[name] = _lab_value(value, outputs[name], _sentinels(card, [outputs[name]])[name])
    # For a model that averages, even an empty history says that the readings are not means.
    no_rows = "{}" if card.average and history is not None and "features" in document else None
    observation = Observation(
        id=request.id or uuid.uuid4().hex,
        asset=request.asset or DEFAULT_ASSET,
        time=time or datetime.now(UTC),
        features=dict(zip(inputs, readings, strict=True)) if "features" in document else {},
        measured=measured,
        units={column.name: column.unit for column in card.inputs + card.outputs if column.unit},
        history=pack_history(inputs, earlier) or no_rows,
    )
    return observation, time is not None


def _sentinels(card: ModelCard, columns: list[Column]) -> _Sentinels:
    return {column.name: sentinel_values(card.sentinels_of(column)) for column in columns}


def _stored_row(
    columns: list[Column], sentinels: _Sentinels, row: object, place: Place
) -> list[Value | None]:
    """Checks one row of a lab value, and returns it as it is stored. A label may be unknown."""
    values, stored = ordered_row(row, [column.name for column in columns], place), []
    as_readings(values, columns, place, by_name=isinstance(row, dict))
    for column, value in zip(columns, values, strict=True):
        stored.append(reading := _as_stored(value, column, sentinels[column.name]))
        if isinstance(reading, int | float) and not _fits(reading, column):
            raise InvalidError((*place, column.name), "does_not_fit", column.refusal(reading))
    return stored


def _lab_value(value: object, column: Column, sentinels: list[float]) -> Value:
    """Checks one of `measured`, and returns it as it is stored."""
    place = "measured", column.name
    if column.type == "category":
        label = _as_stored(value, column, []) if isinstance(value, str | bool | float) else None
        return _known_label(label, column, place)
    if not isinstance(value, float | bool) or not _takes(column, value):
        raise InvalidError(place, "float_type", "Input should be a valid number")
    if not math.isfinite(value):
        raise InvalidError(place, "finite_number", "Input should be a finite number")
    if (stored := _as_stored(value, column, sentinels)) is None:
        raise InvalidError(place, "sentinel", "For this model it means no value")
    if not _fits(value, column):
        raise InvalidError(place, "does_not_fit", column.refusal(value))
    return stored


def _as_stored(value: Value | None, column: Column | None, sentinels: list[float]) -> Value | None:
    """Returns a label as text, a whole-number column's value as an int, and any other as a float.

    A text too long to be a label is cut, so that it stays unknown.
    """
    if isinstance(value, bool) and column and column.holds == _TRUTH:
        return int(value)
    if isinstance(value, str | bool) or (column and column.type == "category"):
        text = (label_text(value) or "")[: MAX_LABEL_LENGTH + 1]
        return text.encode(errors="replace").decode() or None  # A lone surrogate is not UTF-8.
    if value is None or value in sentinels:
        return None
    is_whole = column and column.type == "integer" and value % 1 == 0 and abs(value) <= MAX_WHOLE
    return int(value) if is_whole else float(value)


def _takes(column: Column, value: object) -> bool:
    """Returns whether the column takes values of this JSON type."""
    if isinstance(value, bool):
        return column.type == "category" or column.holds == _TRUTH
    return column.type == "category" or not isinstance(value, str)


def _fits(value: float, column: Column) -> bool:
    if column.type != "integer":
        return column.holds is None or column.holds[0] <= value <= column.holds[1]
    low, high = column.holds or (-MAX_WHOLE, MAX_WHOLE)
    return low <= value <= high and value % 1 == 0


def _known_label(label: Value | None, column: Column, place: Place) -> str:
    """Returns an output's label, or raises InvalidError with the known ones."""
    if isinstance(label, str) and column.index_of(label) >= 0:
        return label
    labels = column.labels or []
    known = ", ".join(map(repr, labels[:_LISTED_LABELS]))
    more = f", and {len(labels) - _LISTED_LABELS:,} more" * (len(labels) > _LISTED_LABELS)
    raise InvalidError(place, "unknown_category", f"{column.name} must be one of {known}{more}")


class RecordRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Served predictions to add to the prediction log."""

    records: Annotated[list[Record], Meta(min_length=1, max_length=MAX_RECORDS)]


def parse_records(body: bytes, model: Versions, zone: str | None) -> list[Record]:
    """Returns the checked records. Their names must be their version's, if that still exists."""
    records = decode_struct(body, RecordRequest).records
    # Only a loaded card is sure to mark its whole numbers.
    cards = {**model.cards, **{served.version: served.card for served in model.loaded.values()}}
    columns = {version: _columns_by_name(card) for version, card in cards.items()}
    described = model.described.card
    every_input = [column for card in (*cards.values(), described) for column in card.inputs]
    sentinels = defaultdict(
        partial(sentinel_values, described.missing_values), _sentinels(described, every_input)
    )
    latest = datetime.now(UTC) + MAX_CLOCK_SKEW
    zone = zone or described.time_zone  # Readings have the historian's clock, even if that is UTC.
    for i, record in enumerate(records):
        if zone is None and record.time.tzinfo is None:  # Lab values would match the wrong rows.
            raise _no_zone(("records", i, "time"))
        record.time = _checked_time(record.time, zone, ("records", i, "time"))
        is_known = record.version in columns
        inputs, outputs = columns[record.version or "" if is_known else model.described.version]
        if is_known:
            _check_columns(record, inputs, outputs, ("records", i))
        try:
            record.features = _stored_values(record.features, inputs, sentinels)
            record.predictions = _stored_values(record.predictions, outputs, defaultdict(list))
        except OverflowError:
            raise InvalidError(("records", i), "value_error", "Number out of range") from None
        if record.time > latest:
            message = "time is over five minutes from now. Check its zone"
            raise InvalidError(("records", i, "time"), "time_range", message)
        if (record.quality == "bad") == any(v is not None for v in record.predictions.values()):
            message = "A bad record must have no predictions, and any other at least one"
            raise InvalidError(("records", i, "predictions"), "value_error", message)
        if record.quality != "bad" and not (record.running and record.version):
            message = "A record with no version, or of a stopped unit, must be bad"
            raise InvalidError(("records", i, "quality"), "value_error", message)
    return records


def _columns_by_name(card: ModelCard) -> tuple[dict[str, Column], dict[str, Column]]:
    return {c.name: c for c in card.inputs}, {c.name: c for c in card.outputs}


def _check_columns(
    record: Record, inputs: Mapping[str, Column], outputs: Mapping[str, Column], place: Place
) -> None:
    """Checks a record's names and types. Its readings may be any that a model refuses or flags."""
    for field in ("features", "predictions", "lower", "upper"):
        side, columns = ("input", inputs) if field == "features" else ("output", outputs)
        for name, value in getattr(record, field).items():
            if (column := columns.get(name)) is None:
                raise unknown_key((*place, field), name, [*columns], side)
            if not _takes(column, value):
                raise InvalidError((*place, field, name), "value_error", f"{name} is a number")
            if column.type == "category" and field == "predictions" and value is not None:
                _known_label(label_text(value), column, (*place, field, name))


def _stored_values(values: Values, columns: Mapping[str, Column], sentinels: _Sentinels) -> Values:
    return {name: _as_stored(v, columns.get(name), sentinels[name]) for name, v in values.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key, whose first value would be acknowledged and lost."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise InvalidError((), "json_invalid", f"The body repeats the key {printable(key)!r}")
        values[key] = value
    return values


def _no_zone(place: Place) -> InvalidError:
    message = f"time has no zone, and the plant's is not known. {ZONE_REMEDIES}"
    return InvalidError(place, "timezone_aware", message)


def _sample_time(text: object, zone: str | None) -> datetime:
    """Returns a lab value's time. Labs write local times, so UTC is never assumed."""
    if zone is None:
        with suppress(ValueError):
            if parse_iso(text).tzinfo is None:
                raise _no_zone(("time",))
    return parse_field_time(text, "time", zone)


def parse_field_time(text: object, field: str, zone: str | None) -> datetime:
    """Returns the time in a body's field, in UTC. It raises InvalidError."""
    try:
        return _checked_time(parse_time(text, zone), zone, (field,))
    except ValueError as error:
        raise InvalidError((field,), "datetime_parsing", f"{field} {error}") from None


def _checked_time(time: datetime, zone: str | None, place: Place) -> datetime:
    """Returns the time in UTC. A mistyped year would make a value the newest for good."""
    try:
        time = in_zone(time, zone)
    except ValueError as error:
        raise InvalidError(place, "datetime_parsing", f"{place[-1]} {error}") from None
    if not _EARLIEST <= time <= datetime.now(UTC) + timedelta(days=1):
        message = f"{place[-1]} is before 1900, or over a day from now"
        raise InvalidError(place, "time_range", message)
    return time.astimezone(UTC)
