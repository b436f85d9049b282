"""Turns the body of a request that adds a lab value into an Observation."""

import codecs
import uuid
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sensorserve.codecs.rows import NamedRow, Reading, Rows, in_order
from sensorserve.codecs.validation_errors import (
    bad_history,
    bad_reading,
    load_object,
    printable,
    unknown_key,
)
from sensorserve.errors import InvalidError, Place
from sensorserve.feedback.observation import (
    DEFAULT_ASSET,
    MAX_NAME,
    Observation,
    pack_history,
    parse_time,
)
from sensorserve.missing import sentinel_values
from sensorserve.model.card import ModelCard

NAME_RULES: dict[str, Any] = {"max_length": MAX_NAME, "pattern": r"^[^\x00-\x1f\x7f]*$"}
Name = Annotated[str, Field(**NAME_RULES)]
_Measured = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_EARLIEST = datetime(1900, 1, 1, tzinfo=UTC)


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
