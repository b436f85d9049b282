"""Reads a pandas or Polars frame as `sensorserve predict` reads a file, and answers in kind."""

import re
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.client.errors import InvalidRequestError
from sensorserve.client.rows import Batch, Caveat, as_history, is_frame, is_of
from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.common.units import names_and_units, same_unit
from sensorserve.inference.result import (
    QUALITIES,
    InferenceResult,
    flag_texts,
    number_columns,
    with_unique_names,
)
from sensorserve.inference.windows import Series
from sensorserve.model.card import ModelCard
from sensorserve.tables.columns.roles import says_when_or_where
from sensorserve.tables.errors import TableError
from sensorserve.tables.read import table_of_frame
from sensorserve.tables.reshape.concat import combine
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.timeline import possible_times

_SAMPLE_ROWS = 200  # Enough to tell a column of timestamps.
_ROWS_AT_ONCE = 2048  # Columns become rows within the cache.
_FLAG_ADVICE = re.compile(r"(?:\. |: )[Gg]ive [^.]*--.*", re.DOTALL)


@dataclass(kw_only=True)
class FrameBatch(Batch):
    frame: Any
    times: list[int]  # The columns that the answer keeps.
    order: Indices | None  # For each of the frame's rows, its place among those scored.

    @property
    def time(self) -> datetime | None:
        timeline = table_of_frame(_clock(self.frame, self.times)).timeline
        if timeline is None or timeline.kind != "dates":
            return None
        if timeline.fault or len(found := possible_times([timeline])) > 1:
            raise InvalidRequestError("The row's time is unclear. Give `time`.")
        return None if np.isnan(at := found[0][0][0]) else datetime.fromtimestamp(at, UTC)

    def answer(self, result: InferenceResult, caveat: Caveat) -> Any:
        result = result if self.order is None else result.rows(self.order)
        frame, (which, texts) = self.frame, flag_texts(self.card, result)
        labels: dict[str, tuple[NDArray[Any], Any]] = {
            "quality": (result.quality, QUALITIES),
            "flags": (which, texts),
        }
        numbers = number_columns(self.card, result)
        if isinstance(frame, pl.DataFrame):
            columns = [
                *((frame.columns[i], frame.to_series(i)) for i in self.times),
                *((name, pl.Series(values, nan_to_null=True)) for name, values in numbers),
                *((k, pl.Series(v, dtype=pl.String).gather(at)) for k, (at, v) in labels.items()),
            ]
            return pl.DataFrame(with_unique_names(columns))
        pandas = sys.modules["pandas"]
        arrays = [
            *((frame.columns[i], frame.iloc[:, i].array) for i in self.times),
            *numbers,
            *((k, pandas.Series([*v, ""]).array.take(at)) for k, (at, v) in labels.items()),
        ]
        return pandas.DataFrame(with_unique_names(arrays), index=frame.index)


def frame_batch(frame: Any, history: Any, name: str, card: ModelCard) -> Batch:
    readings, times, order = frame_readings(frame, card, "rows"), _time_columns(frame, card), None
    earlier = None if history is None else as_history(history, card)
    series: list[Series] = [(earlier, readings)]
    if card.window > 1 and len(frame) and (clock := _clock(frame, times)).width:
        if is_frame(history) and len(history):
            before = _clock(history, _time_columns(history, card))
            if before.width:
                clock, earlier = _joined(before, clock), None
                readings = np.concatenate([frame_readings(history, card, "history"), readings])
        places, runs = _in_runs(clock, card)
        series = [(None if run.start else earlier, readings[places[run]]) for run in runs]
        order = places.argsort()[-len(frame) :]
        if len(readings) > len(frame):
            series, order = _without_history(series, order)
    return FrameBatch(name, card, series, has_flags=True, frame=frame, times=times, order=order)


def _joined(before: pl.DataFrame, clock: pl.DataFrame) -> pl.DataFrame:
    """Puts two clocks end to end, whatever their columns are called."""
    kinds = [[each.is_temporal() for each in side.dtypes] for side in (before, clock)]
    if kinds[0] != kinds[1]:
        raise InvalidRequestError(
            f"`history` has its times in {before.columns} and `rows` in {clock.columns}, which are "
            "of other kinds. Give each one column of datetimes."
        )
    before = before.rename(dict(zip(before.columns, clock.columns, strict=True)))
    in_utc = pl.selectors.datetime().dt.convert_time_zone("UTC")
    same = before.dtypes == clock.dtypes
    return pl.concat(
        [side if same else side.with_columns(in_utc) for side in (before, clock)],
        how="vertical_relaxed",
    )


def _without_history(series: list[Series], order: Indices) -> tuple[list[Series], Indices]:
    """Asks for no answers for the rows of a run that lie before or after all the wanted ones."""
    wanted, trimmed, kept, start = np.sort(order), list[Series](), [], 0
    for _, readings in series:
        low, high = wanted.searchsorted([start, start + len(readings)])
        if high > low:
            first, end = wanted[low] - start, wanted[high - 1] + 1 - start
            trimmed.append((readings[:first], readings[first:end]))
            kept.append(np.arange(first, end) + start)
        start += len(readings)
    return trimmed, np.concatenate(kept).searchsorted(order)


def last_run(history: Any, card: ModelCard) -> Float64Array:
    readings = frame_readings(history, card, "history")
    if card.window == 1 or not (clock := _clock(history, _time_columns(history, card))).width:
        return readings
    places, runs = _in_runs(clock, card)
    return readings[places[runs[-1]]]


def frame_readings(frame: Any, card: ModelCard, what: str) -> Float64Array:
    headers, columns = _headers(frame), []
    for column in card.inputs:
        if len(found := _places(headers, column.name)) != 1:
            listed = ", ".join(repr(each.header) for each in headers.fields[:30])
            many = "more than one column" if found else "no column"
            raise InvalidRequestError(f"`{what}` has {many} {column.name!r}. It has {listed}.")
        if not same_unit(unit := headers.fields[found[0]].unit, column.unit):
            raise InvalidRequestError(
                f"`{what}` has {column.name} in {unit}, but the model takes {column.unit}."
            )
        columns.append(_numbers(_column(frame, found[0]), what))
    readings = np.empty((len(frame), len(columns)))
    for first in range(0, len(frame), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        np.stack([values[part] for values in columns], axis=1, out=readings[part])
    return readings


def _headers(frame: Any) -> Table:
    headers, none = [str(each).strip() for each in frame.columns], pl.Series()
    fields = [
        Field(name=name, header=header, unit=unit, kind="empty", values=none)
        for header, (name, unit) in zip(headers, names_and_units(headers), strict=True)
    ]
    return Table("The frame", fields, [])


def _places(headers: Table, name: str) -> list[int]:
    exact = [i for i, field in enumerate(headers.fields) if field.header == name]
    found = None if exact else headers.get(name)
    return exact or [i for i, field in enumerate(headers.fields) if field is found]


def _column(frame: Any, place: int) -> Any:
    return frame.to_series(place) if isinstance(frame, pl.DataFrame) else frame.iloc[:, place]


def _numbers(column: Any, what: str) -> Float64Array:
    if isinstance(column, pl.Series):
        if column.dtype.is_numeric() or column.dtype == pl.Boolean or not column.count():
            return column.cast(pl.Float64).to_numpy()
    else:
        types = sys.modules["pandas"].api.types
        held = types.infer_dtype(column) if column.dtype == object else ""
        numeric = held in ("floating", "integer", "mixed-integer-float", "decimal", "boolean")
        if column.dtype.kind in "biuf" or numeric or column.isna().all():
            return np.asarray(column.to_numpy(float, na_value=np.nan))
    raise InvalidRequestError(
        f"In `{what}`, the column {column.name!r} holds {column.dtype}, not numbers. Convert it, "
        "with a null for each missing reading."
    )


def _as_polars(column: Any) -> pl.Series:
    """Converts a pandas column or index without pyarrow, which may not be installed."""
    if isinstance(column, pl.Series):
        return column
    if is_of(column.dtype, "pandas", "PeriodDtype"):
        return pl.Series(column.array.to_timestamp().to_numpy("datetime64[us]"))
    if column.dtype.kind in "mM":  # A time with a zone becomes UTC.
        return pl.Series(column.to_numpy(f"{column.dtype.kind}8[us]"))
    if column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy(float, na_value=np.nan), nan_to_null=True)
    texts = [None if gap else str(each) for each, gap in zip(column, column.isna(), strict=True)]
    return pl.Series(texts, dtype=pl.String)


def _time_columns(frame: Any, card: ModelCard) -> list[int]:
    headers, head = _headers(frame), frame.head(_SAMPLE_ROWS)
    own = {i for column in card.inputs + card.outputs for i in _places(headers, column.name)}
    others = {f.name: i for i, f in enumerate(headers.fields) if i not in own}
    columns = {name: _as_polars(_column(head, i)) for name, i in others.items()}
    timed = {name for name, values in columns.items() if values.dtype.is_temporal()}
    return [others[name] for name in columns if name in timed or _says_when(name, columns[name])]


def _says_when(name: str, values: pl.Series) -> bool:
    table = table_of_frame(pl.DataFrame({name: values}), timeline=False)
    return any(map(says_when_or_where, table.fields))


def _clock(frame: Any, times: list[int]) -> pl.DataFrame:
    """Returns the frame's times. An index that holds them outranks the columns."""
    if not isinstance(frame, pl.DataFrame):
        for level in map(frame.index.get_level_values, range(frame.index.nlevels)):
            name, sample = str(level.name or "index"), _as_polars(level[:_SAMPLE_ROWS])
            if sample.dtype.is_temporal() or _says_when(name, sample):
                return pl.DataFrame({name: _as_polars(level)})
    fields = _headers(frame).fields
    return pl.DataFrame({fields[i].name: _as_polars(_column(frame, i)) for i in times})


def _in_runs(clock: pl.DataFrame, card: ModelCard) -> tuple[Indices, list[slice]]:
    """Returns the rows in time order, and the runs of them that have no gap."""
    clock = clock.with_columns(pl.selectors.duration() + pl.datetime(2000, 1, 1))
    try:
        history, runs = combine([table_of_frame(clock)]).in_runs(card.period)
    except TableError as error:
        raise InvalidRequestError(
            f"{_FLAG_ADVICE.sub('.', str(error))} Give one asset's rows, at the model's period, "
            "with their times in one column of datetimes."
        ) from None
    return history.order, runs
