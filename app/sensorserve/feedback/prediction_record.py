"""A prediction that was served, with the readings that it came from."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from sensorserve.feedback.observation import MAX_NAME
from sensorserve.inference.request import DEFAULT_ASSET
from sensorserve.inference.result import FlagCode, Quality

MAX_RECORDS = 5000  # In one request.
MOST_AHEAD = timedelta(minutes=5)  # That another machine's clock may be.
_LATE = timedelta(seconds=5)  # A stream takes about this long at most to store a record.

_FAULTS = "frozen", "spike", "inconsistent"

Values = dict[str, float | None]
_Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f]*\Z")]


class RecordedFlag(Struct, frozen=True, forbid_unknown_fields=True):
    input: str | None
    code: FlagCode


class Record(Struct, kw_only=True, forbid_unknown_fields=True):
    """Everything is by name, so that it outlives its version."""

    asset: _Name = DEFAULT_ASSET
    time: Annotated[datetime, Meta(description="Without a zone it is UTC")]
    period: Annotated[float, Meta(ge=0.001, le=4e8, description="Seconds until the next is due")]
    version: _Name | None = None
    features: Values
    predictions: Values
    lower: Values = {}
    upper: Values = {}
    quality: Quality
    flags: list[RecordedFlag] = []
    running: Annotated[bool, Meta(description="false while the unit is stopped")] = True
    reason: (
        Annotated[str, Meta(max_length=500, description="Why it is bad, or was not published")]
        | None
    ) = None

    def stands_at(self, time: datetime) -> bool:
        """Returns whether it was still the current one at that time, had none followed it."""
        return self.time <= time <= self.time + timedelta(seconds=2 * self.period) + _LATE

    @property
    def doubt(self) -> str | None:
        """What its readings cannot show by themselves. A gap or a value out of range, they can."""
        if not self.running:
            return "the unit was stopped"
        faults = (f"{f.input} was flagged {f.code}" for f in self.flags if f.code in _FAULTS)
        is_explained = self.quality == "good" or self.flags
        return ", ".join(faults) or (
            None if is_explained else f"they were recorded as {self.quality}"
        )


def mean_of(rows: Sequence[Values], name: str) -> float | None:
    known = [value for row in rows if (value := row.get(name)) is not None]
    return float(np.sum(np.divide(known, len(known)))) if known else None
