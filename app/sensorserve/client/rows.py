"""Turns what a caller gives `predict` into readings, and the result into the same kind of thing."""

import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from sensorserve.client.errors import InvalidRequestError
from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.windows import Series
from sensorserve.model.card import ModelCard, no_sensor_limits

log = logging.getLogger("sensorserve.client")

_MOST_NOTES = 100


class Intervals(NamedTuple):
    """Predictions with their 90% intervals. Each is [rows, outputs]."""

    predictions: Float32Array
    lower: Float32Array
    upper: Float32Array


class Caveat:
    """Says once that an array hides its rows' quality, and once each of the service's notes."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def note(self, text: str | None) -> None:
        if text and text not in self._said and len(self._said) < _MOST_NOTES:
            self._said.add(text)
            log.warning("%s", text)

    def __call__(self, name: str, result: InferenceResult) -> None:
        if name not in self._said and (doubtful := np.count_nonzero(result.quality)):
            self._said.add(name)
            log.warning(
                "%d of %d predictions of %s are uncertain or bad, for readings that are missing or "
                "doubtful, or too little history. Give a frame to get each row's quality.",
                *(doubtful, len(result.quality), name),
            )


@dataclass
class Batch:
    name: str
    card: ModelCard
    series: list[Series]
    has_flags: bool = False  # Whether its answer shows them.
    check_sensors: bool = False

    @property
    def count(self) -> int:
        return sum(len(readings) for _, readings in self.series)

    @property
    def time(self) -> datetime | None:
        """The first row's date and time, if the rows say."""
        return None

    def parts(self, most_rows: int, back: int) -> Iterator[Series]:
        """Cuts the series up. Each part has up to `back` rows before it."""
        for history, readings in self.series:
            for first in range(0, len(readings), most_rows):
                earlier = readings[max(0, first - back) : first]
                if history is not None and len(earlier) < back:
                    earlier = np.concatenate([history[len(earlier) - back :], earlier])
                yield earlier, readings[first : first + most_rows]

    def no_result(self, *, intervals: bool) -> InferenceResult:
        none = np.empty((0, len(self.card.outputs)), np.float32)
        ends = none if intervals else None
        return InferenceResult(none, np.empty(0, np.uint8), None, lower=ends, upper=ends)

    def answer(self, result: InferenceResult, caveat: Caveat) -> Any:
        caveat(self.name, result)
        if result.lower is None or result.upper is None:
            return result.predictions
        return Intervals(result.predictions, result.lower, result.upper)


def is_of(rows: object, library: str, kind: str) -> bool:
    """Returns whether it is of that library's class, without importing the library."""
    return isinstance(rows, getattr(sys.modules.get(library), kind, ()))


def is_frame(rows: object) -> bool:
    return is_of(rows, "pandas", "DataFrame") or is_of(rows, "polars", "DataFrame")


def as_batch(
    rows: Any, history: Any, name: str, card: ModelCard, checked_rows: int | None = None
) -> Batch:
    """`checked_rows` asks for the sensor checks, and is how many earlier rows they use."""
    if checked_rows is not None:  # Its rows are then cut into runs and parts as a window's are.
        card = replace(card, window=checked_rows + 1)
    if is_frame(rows):
        from sensorserve.client.frames import frame_batch

        batch = frame_batch(rows, history, name, card)
    else:
        earlier = None if history is None else as_history(history, card)
        batch = Batch(name, card, [(earlier, as_readings(rows, card, "rows"))])
    batch.check_sensors = checked_rows is not None
    return batch


def rows_to_check(name: str, rows_back: int | None, *, wanted: bool) -> int | None:
    """Returns `checked_rows` for a model whose checks use so many rows, or that has none."""
    if wanted and rows_back is None:
        raise InvalidRequestError(f"{no_sensor_limits(name)}.")
    return rows_back if wanted else None


def as_history(rows: Any, card: ModelCard) -> Float64Array:
    """Returns them oldest first. Of a frame with times, that is the rows after its last gap."""
    if not is_frame(rows) or not len(rows):
        return as_readings(rows, card, "history")
    from sensorserve.client.frames import last_run

    return last_run(rows, card)


def as_readings(rows: Any, card: ModelCard, what: str) -> Float64Array:
    """Returns [rows, inputs]. Whatever has names is matched by them, and the rest by position."""
    if is_frame(rows):
        from sensorserve.client.frames import frame_readings

        return frame_readings(rows, card, what)
    names = [column.name for column in card.inputs]
    if is_of(rows, "polars", "LazyFrame") or hasattr(rows, "column_names"):
        raise InvalidRequestError(f"`{what}` must be a pandas or a collected Polars frame.")
    if _names_of(rows) is not None:
        rows = np.transpose(_by_name(rows, names, what))
    elif isinstance(rows, list | tuple) and any(
        type(row) is not list and _names_of(row) is not None for row in rows
    ):
        rows = [row if _names_of(row) is None else _by_name(row, names, what) for row in rows]
    readings = _numbers(rows, what)
    if readings.shape == (0,):
        return readings.reshape(0, len(names))
    if readings.ndim not in (1, 2) or readings.shape[-1] != len(names):
        raise InvalidRequestError(
            f"`{what}` has the shape {readings.shape}, not one row or [rows, {len(names)}]. "
            f"The inputs are {', '.join(names[:30])}."
        )
    return np.ascontiguousarray(readings.reshape(-1, len(names)))


def _names_of(row: Any) -> list[Any] | None:
    if isinstance(row, Mapping):
        return [*row]
    if is_of(row, "pandas", "Series"):
        return None if row.index.dtype.kind in "iu" else [*row.index]
    fields = getattr(row, "_fields", None) or getattr(getattr(row, "dtype", None), "names", None)
    return [*fields] if fields else None


def _by_name(row: Any, names: list[str], what: str) -> Float64Array:
    given = _names_of(row) or []
    if not (present := set(given)).issuperset(names):
        lacking = next(name for name in names if name not in present)
        raise InvalidRequestError(f"`{what}` lacks {lacking!r}. For a missing reading, give None.")
    row = dict(zip(given, row, strict=True)) if isinstance(row, tuple) else row
    columns = [row[name] for name in names]
    indexes = [each.index for each in columns if is_of(each, "pandas", "Series")]
    if not all(each.equals(indexes[0]) for each in indexes):
        raise InvalidRequestError(f"The series in `{what}` differ in index. Join them in a frame.")
    return _numbers([_numbers(c, what) if np.ma.isMaskedArray(c) else c for c in columns], what)


def _numbers(values: Any, what: str) -> Float64Array:
    try:
        if np.ma.isMaskedArray(values):
            values = np.ma.filled(values.astype(float), np.nan)
        array = np.asarray(values)
        if array.dtype == object:
            gaps = None, getattr(sys.modules.get("pandas"), "NA", None)
            flat = [np.nan if any(v is gap for gap in gaps) else v for v in array.ravel()]
            if not any(isinstance(value, str | bytes) for value in flat):
                array = np.array(flat, float).reshape(array.shape)
        if array.dtype.kind in "biuf":
            return array.astype(np.float64, copy=False)
        why = "it holds text, times or other things"
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        why = str(error)
    raise InvalidRequestError(f"`{what}` must be rows of numbers, all of one length: {why}")
