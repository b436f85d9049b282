"""An observation request's body -> an Observation."""

import codecs
import uuid
from datetime import UTC, datetime, timedelta

from pydantic import ValidationError

from sensorserve.api.errors import InvalidError
from sensorserve.api.lab_schemas import ObservationRequest
from sensorserve.codecs.rows import in_order
from sensorserve.codecs.validation_errors import bad_reading, load_object, printable, unknown_key
from sensorserve.feedback.observation import DEFAULT_ASSET, Observation
from sensorserve.model.card import ModelCard

_EARLIEST = datetime(1900, 1, 1, tzinfo=UTC)


def parse_observation(body: bytes, card: ModelCard) -> tuple[Observation, bool]:
    """Also returns whether it gave its own time."""
    document = load_object(body.removeprefix(codecs.BOM_UTF8), [*ObservationRequest.model_fields])
    inputs, outputs = ([column.name for column in side] for side in (card.inputs, card.outputs))
    row = document["features"]
    if isinstance(row, list) and len(row) == 1 and isinstance(row[0], list | dict):
        row = row[0]
    if fault := bad_reading(row, ("features",), rows_allowed=False):
        raise fault
    readings = in_order(row, inputs, ("features",))
    time = _time(document.get("time"))
    try:
        request = ObservationRequest.model_validate(document | {"features": readings, "time": time})
    except ValidationError as error:
        first = error.errors()[0]
        place = tuple(printable(str(part)) for part in first["loc"])
        raise InvalidError(place, first["type"], first["msg"]) from None
    for name, value in request.measured.items():
        if name not in outputs:
            raise unknown_key(("measured",), name, outputs, "output")
        if value in card.missing_values:
            raise InvalidError(("measured", name), "sentinel", "For this model it means no value")
    observation = Observation(
        id=request.id or uuid.uuid4().hex,
        asset=request.asset or DEFAULT_ASSET,
        time=time or datetime.now(UTC),
        features={
            name: None if value in card.missing_values else value
            for name, value in zip(inputs, readings, strict=True)
        },
        measured=request.measured,
        units={column.name: column.unit for column in card.inputs + card.outputs if column.unit},
    )
    return observation, time is not None


def _time(text: object) -> datetime | None:
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text if isinstance(text, str) else "")
    except ValueError:
        message = "time must be in ISO 8601, such as 2026-01-05T06:00:00Z"
        raise InvalidError(("time",), "datetime_parsing", message) from None
    time = time.replace(tzinfo=time.tzinfo or UTC)
    # A mistyped year would stay the newest value, and keep its pull on the offset, for good.
    if not _EARLIEST <= time <= datetime.now(UTC) + timedelta(days=1):
        raise InvalidError(("time",), "time_range", "time is before 1900, or over a day from now")
    return time.astimezone(UTC)
