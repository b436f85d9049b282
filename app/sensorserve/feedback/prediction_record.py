"""One entry of the prediction log."""

import statistics
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from sensorserve.feedback.observation import MAX_NAME, Value
from sensorserve.inference.request import DEFAULT_ASSET
from sensorserve.inference.result import FlagCode, Quality

MAX_RECORDS = 5000  # In one request.
MAX_CLOCK_SKEW = timedelta(minutes=5)  # How far ahead another machine's clock may run.
_STORING_DELAY = timedelta(seconds=5)  # The longest that a stream takes to store a record.
_SENSOR_FAULTS = "frozen", "spike", "inconsistent"

Values = dict[str, Value | bool | None]  # A truth value is stored as a label, or as 0 or 1.
_Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f]*\Z")]


class RecordedFlag(Struct, frozen=True, forbid_unknown_fields=True):
    """A flag that a served prediction had, and the input that it is about."""

    input: str | None
    code: FlagCode


class Record(Struct, kw_only=True, forbid_unknown_fields=True):
    """A served prediction with its readings. Values are by name, so it outlives its version."""

    asset: _Name = DEFAULT_ASSET
    time: Annotated[
        datetime, Meta(description="Without a zone it is in the service's or the model's")
    ]
    period: Annotated[float, Meta(ge=0.001, le=4e8, description="Seconds until the next is due")]
    version: _Name | None = None
    features: Values
    predictions: Values
    lower: dict[str, float | None] = {}
    upper: dict[str, float | None] = {}
    quality: Quality
    flags: list[RecordedFlag] = []
    running: Annotated[bool, Meta(description="false while the unit is stopped")] = True
    reason: (
        Annotated[str, Meta(max_length=500, description="Why it is bad, or was not published")]
        | None
    ) = None
    held: Annotated[list[str], Meta(description="Inputs with no new reading, or steady ones")] = []
    unsure: Annotated[bool, Meta(description="Its source was silent, or may have stopped")] = False

    def is_current_at(self, time: datetime) -> bool:
        """Returns whether it can stand for this time. The next record may not be stored yet."""
        return self.time <= time <= self.time + timedelta(seconds=2 * self.period) + _STORING_DELAY

    @property
    def doubt(self) -> str | None:
        """What was wrong with its readings, that no model would find in them."""
        if not self.running:
            return "the unit was stopped"
        if self.unsure:
            return "their source was silent, or the unit was not known to run"
        if self.quality != "good" and not self.flags and self.version:
            return f"they were recorded as {self.quality}"
        return None

    @property
    def faults(self) -> list[tuple[str, str]]:
        """Each input and code that the sensor checks flagged."""
        return [(f.input, f.code) for f in self.flags if f.input and f.code in _SENSOR_FAULTS]


def mean_of(rows: Sequence[Mapping[str, Value | None]], name: str) -> float | None:
    """Returns the mean of the numbers that the rows have for this name, without overflow."""
    known = [value for row in rows if isinstance(value := row.get(name), int | float)]
    return float(np.sum(np.divide(known, len(known)))) if known else None


def average_of(rows: Sequence[Values], name: str) -> Value | None:
    """Returns the mean for this name or, of labels and whole numbers, the commonest.

    A tie goes to the one that comes first in `rows`.
    """
    known = [value for row in rows if (value := row.get(name)) is not None]
    if known and not any(isinstance(value, float) for value in known):
        return statistics.mode(known)
    return mean_of(rows, name)
