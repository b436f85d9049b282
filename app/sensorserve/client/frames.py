"""Reads a pandas or Polars frame as `sensorserve predict` reads a file, and answers with a frame.

pandas is never imported here: a caller that passes its frames has imported it already.
"""

import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.client.batch import Batch, Warnings, cut_into_runs
from sensorserve.client.errors import InvalidRequestError
from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.common.units import names_and_units, same_unit
from sensorserve.inference.result import (
    QUALITIES,
    InferenceResult,
    flag_texts,
    number_columns,
    with_unique_names,
)
from sensorserve.model.card import ModelCard
from sensorserve.tables.columns.roles import is_time_or_asset
from sensorserve.tables.errors import TableError
from sensorserve.tables.read import table_of_frame
from sensorserve.tables.reshape.concat import combine
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.timeline import possible_times

_SAMPLE_ROWS = 200  # Enough to recognise a column of timestamps.
_TRANSPOSE_ROWS = 2048  # A block of this many rows stays in the CPU's cache.


@dataclass(kw_only=True)
class _FrameBatch(Batch):
    frame: Any
    time_columns: list[int]  # The positions of the columns that the answer keeps.

    def first_time(self) -> datetime | None:
        timeline = table_of_frame(_times(self.frame, self.time_columns)).timeline
        if timeline is None or timeline.kind != "dates":
            return None
        if timeline.fault or len(interpretations := possible_times([timeline])) > 1:
            raise InvalidRequestError("The row's time is unclear. Give `time`.")
        seconds = interpretations[0][0][0]
        return None if np.isnan(seconds) else datetime.fromtimestamp(seconds, UTC)

    def answer(self, model: str, result: InferenceResult, warnings: Warnings) -> Any:
        frame, numbers = self.frame, number_columns(self.card, result)
        # For each column of text: every row's index into its distinct texts, and those texts.
        labels: dict[str, tuple[NDArray[Any], Any]] = {
            "quality": (result.quality, QUALITIES),
            "flags": flag_texts(self.card, result),
        }
        if isinstance(frame, pl.DataFrame):
            columns = [(frame.columns[i], frame.to_series(i)) for i in self.time_columns]
            columns += [(name, pl.Series(values, nan_to_null=True)) for name, values in numbers]
            for name, (indices, texts) in labels.items():
                columns.append((name, pl.Series(texts, dtype=pl.String).gather(indices)))
            return pl.DataFrame(with_unique_names(columns))
        pandas = sys.modules["pandas"]
        arrays = [(frame.columns[i], frame.iloc[:, i].array) for i in self.time_columns] + numbers
        for name, (indices, texts) in labels.items():  # The "" makes it text even if all are None.
            arrays.append((name, pandas.Series([*texts, ""]).array.take(indices)))
        return pandas.DataFrame(with_unique_names(arrays), index=frame.index)


def frame_batch(frame: Any, history: Any, card: ModelCard, rows_back: int) -> Batch:
    """Returns a frame's rows as a batch. `history` is a frame, an array of readings or None."""
    readings, time_columns = _readings(frame, card, "rows"), _time_columns(frame, card)
    batch = _FrameBatch(card, [], rows_back, frame=frame, time_columns=time_columns)
    has_history_frame = not isinstance(history, np.ndarray | None)
    is_timed = bool(rows_back and len(frame) and (times := _times(frame, time_columns)).width)
    if is_timed and has_history_frame and (earlier_times := _history_times(history, card)).width:
        # The times decide which rows of the history lead up to which of the frame.
        readings = np.concatenate([_readings(history, card, "history"), readings])
        order, runs = _find_runs(_concat_times(earlier_times, times), card)
        batch.runs, batch.order = cut_into_runs(readings, order, runs, len(history))
        return batch
    if has_history_frame:
        history = last_run(history, card, rows_back)
    if is_timed:
        batch.runs, batch.order = cut_into_runs(readings, *_find_runs(times, card))
        batch.runs[0] = history, batch.runs[0][1]  # A history without times precedes the first run.
    else:
        batch.runs = [(history, readings)]
    return batch


def last_run(history: Any, card: ModelCard, rows_back: int) -> Float64Array:
    """Returns a history frame's readings, oldest first. With times, those after its last gap."""
    readings = _readings(history, card, "history")
    if not rows_back or not (times := _history_times(history, card)).width:
        return readings
    order, runs = _find_runs(times, card)
    return readings[order[runs[-1]]]


def _find_runs(times: pl.DataFrame, card: ModelCard) -> tuple[Indices, list[slice]]:
    """Returns the indices of the rows in time order, and the runs of consecutive ones."""
    times = times.with_columns(pl.selectors.duration() + pl.datetime(2000, 1, 1))
    try:
        history, runs = combine([table_of_frame(times)]).in_runs(card.period)
    except TableError as error:
        raise InvalidRequestError(
            f"{error} Give one asset's rows, at the model's period, with their times in one "
            "column of datetimes."
        ) from None
    return history.order, runs


def _readings(frame: Any, card: ModelCard, argument: str) -> Float64Array:
    """Returns [rows, inputs], matching the columns by name and checking their units."""
    headers, columns = _headers(frame), []
    for column in card.inputs:
        if len(positions := _positions(headers, column.name)) != 1:
            listed = ", ".join(repr(field.header) for field in headers.fields[:30])
            count = "more than one column" if positions else "no column"
            raise InvalidRequestError(f"`{argument}` has {count} {column.name!r}. It has {listed}.")
        if not same_unit(unit := headers.fields[positions[0]].unit, column.unit):
            raise InvalidRequestError(
                f"`{argument}` has {column.name} in {unit}, but the model takes {column.unit}."
            )
        columns.append(_as_floats(_column(frame, positions[0]), argument))
    readings = np.empty((len(frame), len(columns)))
    for first in range(0, len(frame), _TRANSPOSE_ROWS):
        block = slice(first, first + _TRANSPOSE_ROWS)
        np.stack([values[block] for values in columns], axis=1, out=readings[block])
    return readings


def _headers(frame: Any) -> Table:
    """Returns an empty table with the frame's headers, to look names up as in a file."""
    headers, no_values = [str(name).strip() for name in frame.columns], pl.Series()
    fields = [
        Field(name=name, header=header, unit=unit, kind="empty", values=no_values)
        for header, (name, unit) in zip(headers, names_and_units(headers), strict=True)
    ]
    return Table("The frame", fields, [])


def _positions(headers: Table, name: str) -> list[int]:
    """Returns the columns with exactly this header or, if there is none, the one it matches."""
    exact = [i for i, field in enumerate(headers.fields) if field.header == name]
    match = None if exact else headers.get(name)
    return exact or [i for i, field in enumerate(headers.fields) if field is match]


def _column(frame: Any, position: int) -> Any:
    return frame.to_series(position) if isinstance(frame, pl.DataFrame) else frame.iloc[:, position]


def _as_floats(column: Any, argument: str) -> Float64Array:
    if isinstance(column, pl.Series):
        if column.dtype.is_numeric() or column.dtype == pl.Boolean or not column.count():
            return column.cast(pl.Float64).to_numpy()
    else:
        types = sys.modules["pandas"].api.types
        inferred = types.infer_dtype(column) if column.dtype == object else ""
        numeric = inferred in ("floating", "integer", "mixed-integer-float", "decimal", "boolean")
        if column.dtype.kind in "biuf" or numeric or column.isna().all():
            return np.asarray(column.to_numpy(float, na_value=np.nan))
    raise InvalidRequestError(
        f"In `{argument}`, the column {column.name!r} holds {column.dtype}, not numbers. Convert "
        "it, with a null for each missing reading."
    )


def _as_polars(column: Any) -> pl.Series:
    """Converts a pandas column or index without pyarrow, which may not be installed."""
    if isinstance(column, pl.Series):
        return column
    if isinstance(column.dtype, sys.modules["pandas"].PeriodDtype):
        return pl.Series(column.array.to_timestamp().to_numpy("datetime64[us]"))
    if column.dtype.kind in "mM":  # A time with a zone becomes UTC.
        return pl.Series(column.to_numpy(f"{column.dtype.kind}8[us]"))
    if column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy(float, na_value=np.nan), nan_to_null=True)
    texts = [None if null else str(cell) for cell, null in zip(column, column.isna(), strict=True)]
    return pl.Series(texts, dtype=pl.String)


def _time_columns(frame: Any, card: ModelCard) -> list[int]:
    """Returns the positions of the columns that say when or where each row was taken."""
    headers, sample = _headers(frame), frame.head(_SAMPLE_ROWS)
    modelled = {i for c in card.inputs + card.outputs for i in _positions(headers, c.name)}
    others = {field.name: i for i, field in enumerate(headers.fields) if i not in modelled}
    return [i for name, i in others.items() if _holds_times(name, _as_polars(_column(sample, i)))]


def _holds_times(name: str, sample: pl.Series) -> bool:
    if sample.dtype.is_temporal():
        return True
    table = table_of_frame(pl.DataFrame({name: sample}), timeline=False)
    return any(map(is_time_or_asset, table.fields))


def _times(frame: Any, time_columns: list[int]) -> pl.DataFrame:
    """Returns the frame's times, from its index if that holds any, and else from these columns."""
    if not isinstance(frame, pl.DataFrame):
        for level in map(frame.index.get_level_values, range(frame.index.nlevels)):
            if _holds_times(name := str(level.name or "index"), _as_polars(level[:_SAMPLE_ROWS])):
                return pl.DataFrame({name: _as_polars(level)})
    fields = _headers(frame).fields
    return pl.DataFrame({fields[i].name: _as_polars(_column(frame, i)) for i in time_columns})


def _history_times(history: Any, card: ModelCard) -> pl.DataFrame:
    return _times(history, _time_columns(history, card)) if len(history) else pl.DataFrame()


def _concat_times(earlier: pl.DataFrame, later: pl.DataFrame) -> pl.DataFrame:
    """Puts the times of the history before those of the rows, whatever their columns' names."""
    if [t.is_temporal() for t in earlier.dtypes] != [t.is_temporal() for t in later.dtypes]:
        raise InvalidRequestError(
            f"The times of `history`, in {earlier.columns}, and of `rows`, in {later.columns}, "
            "are of different types. Give each one column of datetimes."
        )
    earlier = earlier.rename(dict(zip(earlier.columns, later.columns, strict=True)))
    if earlier.dtypes != later.dtypes:
        in_utc = pl.selectors.datetime().dt.convert_time_zone("UTC")
        earlier, later = earlier.with_columns(in_utc), later.with_columns(in_utc)
    return pl.concat([earlier, later], how="vertical_relaxed")
