"""A lab value with its sample's readings, and an operator's controls on the correction."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta, timezone

import msgspec
import numpy as np
from msgspec import Struct

from sensorserve.common.arrays import Float64Array
from sensorserve.common.units import same_unit
from sensorserve.common.zones import find_zone, in_zone
from sensorserve.errors import SensorserveError
from sensorserve.model.card import Column
from sensorserve.model.categories import UNKNOWN

MAX_NAME = 128  # Characters in an asset's name or an id.
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)

Value = int | float | str  # A category is its label's text, which means the same to any version.
Position = tuple[int, int]  # An observation's microseconds and number, by which they are sorted.


def microseconds(time: datetime) -> int:
    """Returns the time as the database stores it, in microseconds since 1970."""
    return (time - _EPOCH) // _MICROSECOND


def from_microseconds(count: int) -> datetime:
    """Returns a stored time as a datetime in UTC."""
    return _EPOCH + count * _MICROSECOND


def parse_time(text: object, zone: str | None) -> datetime:
    """Reads a time in ISO 8601. One without a zone is in `zone`, or else in UTC.

    A date alone is the start of that day. It raises ValueError, with words to follow "time".
    """
    time = parse_iso(text)
    try:
        date.fromisoformat(str(text))
    except ValueError:
        return in_zone(time, zone)
    # Where the clocks change at midnight, the day still has one first moment.
    return time.replace(tzinfo=timezone(find_zone(zone or "UTC").utcoffset(time) or timedelta()))


def parse_iso(text: object) -> datetime:
    """Reads a time in ISO 8601 as it is written, with a zone or none. It raises ValueError."""
    try:
        return datetime.fromisoformat(text if isinstance(text, str) else "")
    except ValueError:
        raise ValueError("must be in ISO 8601, such as 2026-01-05T06:00:00Z") from None


class ConflictError(SensorserveError):
    """A write conflicts with what is stored, or would exceed the limit on assets."""


@dataclass(frozen=True)
class Selection:
    """Which of a model's observations or records to list. A field that is None matches all."""

    model: str
    asset: str | None = None
    start: datetime | None = None
    end: datetime | None = None  # Not included.
    withdrawn: bool = False  # Whether to list the withdrawn ones instead.


def pack_history(inputs: Sequence[str], rows: Sequence[Sequence[Value | None]]) -> str | None:
    """Returns JSON with each input's earlier readings, oldest first, or None if there are none."""
    columns = dict(zip(inputs, zip(*rows, strict=True), strict=False))
    return msgspec.json.encode(columns, order="sorted").decode() if rows else None


def to_readings(column: Column, values: Sequence[Value | None]) -> Sequence[Value | None]:
    """Returns one input's stored values as numbers or None. A category becomes its index.

    Text is no reading of a number, and a number is no known label: another version stored them.
    """
    if column.labels is not None:
        return [column.index_of(v) if isinstance(v, str | None) else UNKNOWN for v in values]
    if str in map(type, values):
        return [math.nan if isinstance(value, str) else value for value in values]
    return values


def readings_of(rows: Sequence[Mapping[str, Value | None]], inputs: list[Column]) -> Float64Array:
    """Returns stored rows as [rows, inputs]. An input that a row lacks is NaN."""
    columns = [to_readings(column, [row.get(column.name) for row in rows]) for column in inputs]
    return np.array(columns, float).T.copy()


@dataclass(frozen=True, slots=True)
class Source:
    """Which records of the prediction log belong to a lab value."""

    lag: float  # The last was current this many seconds before the sample's time.
    average: float  # If it is not 0, the readings are the means over this many seconds.
    doubt: str | None  # What was wrong with them.
    gave_readings: bool = True  # False if the lab value came with its own.
    faults: tuple[tuple[str, str], ...] = ()  # Each input and code that the sensor checks flagged.
    held: tuple[str, ...] = ()  # Inputs whose rows repeat a reading, and so cannot show it frozen.


@dataclass(frozen=True, slots=True)
class Withdrawal:
    """When and why a lab value was withdrawn."""

    time: datetime
    reason: str | None


@dataclass(slots=True)
class Observation:
    """A lab value. Everything is by name, so that another version of the model can use it."""

    id: str
    asset: str
    time: datetime
    features: dict[str, Value | None]
    measured: dict[str, Value]
    units: dict[str, str]
    history: str | None = None  # From `pack_history`. It stays text until a model needs it.
    source: Source | None = None
    # The store sets these.
    number: int = field(default=0, compare=False)  # The database revision that added it.
    received: datetime | None = field(default=None, compare=False)
    withdrawn: Withdrawal | None = field(default=None, compare=False)

    @property
    def is_from_log(self) -> bool:
        """Whether its readings were taken from the prediction log."""
        return self.source is not None and self.source.gave_readings

    @property
    def recipe(self) -> tuple[float, float]:
        """The lab delay and the average, in seconds, with which its readings were taken."""
        return (self.source.lag, self.source.average) if self.source else (0, 0)

    @property
    def has_means(self) -> bool:
        """Whether its readings are means, and not a row with its history."""
        return self.recipe[1] > 0

    @property
    def history_rows(self) -> int:
        """How many earlier rows are stored with it."""
        columns = msgspec.json.decode(self.history or "{}", type=dict[str, msgspec.Raw])
        return next((len(msgspec.json.decode(column)) for column in columns.values()), 0)

    def earlier_rows(self, inputs: Sequence[Column]) -> Float64Array:
        """Returns its history as [rows, inputs]. An input that it lacks is NaN."""
        columns = msgspec.json.decode(self.history or "{}")
        absent = [None] * len(next(iter(columns.values()), ()))
        return np.array([to_readings(c, columns.get(c.name, absent)) for c in inputs], float).T

    def with_whole_numbers(self, outputs: Sequence[Column]) -> "Observation":
        """Returns it with an int for each whole-number output. The database gives floats."""
        values = ((c.name, self.measured.get(c.name)) for c in outputs if c.type == "integer")
        whole = {k: int(v) for k, v in values if isinstance(v, float) and v.is_integer()}
        return replace(self, measured=self.measured | whole) if whole else self

    def has(self, column: Column) -> bool:
        """Returns whether it has this column, in the same unit, and as text if it is a category."""
        if column.name not in self.features and column.name not in self.measured:
            return False
        value = self.measured.get(column.name, self.features.get(column.name))
        fits = value is None or isinstance(value, str) == (column.type == "category")
        return fits and same_unit(self.units.get(column.name), column.unit)


@dataclass(frozen=True)
class Step:
    """A run of one output's lab values that agree on a far other level."""

    output: str
    start: datetime  # The first sample's time, and the last one's.
    end: datetime
    values: int  # How many there are.
    measured: float  # Their median.
    offset: float  # The correction that they ask for.


class Controls(Struct, frozen=True):
    """What an operator has set for one asset's correction."""

    limits: dict[str, float] = {}  # The largest size of each output's correction.
    frozen: datetime | None = None  # Since when.
    frozen_revision: int | None = None  # Values that were stored after it are not applied.
    reset: datetime | None = None  # Nor are samples from before it.
    stale_after: float | None = None  # These two are in seconds, and are estimated if None.
    lab_delay: float | None = None
    check_sensors: bool = True  # Whether a sample's readings must pass the sensor checks.
    earlier_resets: tuple[datetime, ...] = ()  # What `undo_reset` goes back to, the latest last.
    confirmed_steps: tuple[Step, ...] = ()


NO_CONTROLS = Controls()
