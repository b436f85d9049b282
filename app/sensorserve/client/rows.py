"""Turns the rows that a caller gives into a batch. Only a frame makes it import Polars."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from sensorserve.client.batch import Batch
from sensorserve.client.errors import InvalidRequestError
from sensorserve.common.arrays import Float64Array
from sensorserve.model.card import ModelCard


def as_batch(rows: Any, history: Any, card: ModelCard, rows_back: int) -> Batch:
    """Reads the rows and their history. Frames are cut at their gaps unless `rows_back` is 0."""
    if history is not None and not _is_frame(history):
        history = _as_readings(history, card, "history")
    if _is_frame(rows) or _is_frame(history):
        from sensorserve.client import frames

        if _is_frame(rows):
            return frames.frame_batch(rows, history, card, rows_back)
        history = frames.last_run(history, card, rows_back)
    return Batch(card, [(history, _as_readings(rows, card, "rows"))], rows_back, with_flags=False)


def is_instance(value: object, library: str, class_name: str) -> bool:
    """Returns whether the value is of that library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))


def _is_frame(rows: object) -> bool:
    return is_instance(rows, "pandas", "DataFrame") or is_instance(rows, "polars", "DataFrame")


def _as_readings(rows: Any, card: ModelCard, argument: str) -> Float64Array:
    """Returns [rows, inputs]. Values with names are matched by name, and others by position."""
    inputs = [column.name for column in card.inputs]
    if is_instance(rows, "polars", "LazyFrame") or hasattr(rows, "column_names"):
        raise InvalidRequestError(f"`{argument}` must be a pandas or a collected Polars frame.")
    if _names_of(rows) is not None:
        rows = np.transpose(_by_name(rows, inputs, argument))
    elif isinstance(rows, list | tuple) and any(
        type(row) is not list and _names_of(row) is not None for row in rows
    ):
        rows = [row if _names_of(row) is None else _by_name(row, inputs, argument) for row in rows]
    readings = _as_floats(rows, argument)
    if readings.shape == (0,):
        return readings.reshape(0, len(inputs))
    if readings.ndim not in (1, 2) or readings.shape[-1] != len(inputs):
        raise InvalidRequestError(
            f"`{argument}` has the shape {readings.shape}, not one row or [rows, {len(inputs)}]. "
            f"The inputs are {', '.join(inputs[:30])}."
        )
    return np.ascontiguousarray(readings.reshape(-1, len(inputs)))


def _names_of(row: Any) -> list[Any] | None:
    """Returns the names in a dict, a pandas row, a named tuple or a structured array."""
    if isinstance(row, Mapping):
        return [*row]
    if is_instance(row, "pandas", "Series"):
        return None if row.index.dtype.kind in "iu" else [*row.index]
    fields = getattr(row, "_fields", None) or getattr(getattr(row, "dtype", None), "names", None)
    return [*fields] if fields else None


def _by_name(row: Any, inputs: list[str], argument: str) -> Float64Array:
    """Returns the value, or the column of values, of each input."""
    names = _names_of(row) or []
    if not (given := set(names)).issuperset(inputs):
        lacking = next(name for name in inputs if name not in given)
        message = f"`{argument}` lacks {lacking!r}. For a missing reading, give None."
        raise InvalidRequestError(message)
    row = dict(zip(names, row, strict=True)) if isinstance(row, tuple) else row
    columns = [row[name] for name in inputs]
    indexes = [column.index for column in columns if is_instance(column, "pandas", "Series")]
    if not all(index.equals(indexes[0]) for index in indexes):
        message = f"The series in `{argument}` differ in index. Join them in a frame."
        raise InvalidRequestError(message)
    unmasked = [_as_floats(c, argument) if np.ma.isMaskedArray(c) else c for c in columns]
    return _as_floats(unmasked, argument)


def _as_floats(values: Any, argument: str) -> Float64Array:
    """Converts numbers, with NaN for None, pandas.NA and masked ones. Text is refused."""
    try:
        if np.ma.isMaskedArray(values):
            values = np.ma.filled(values.astype(float), np.nan)
        array = np.asarray(values)
        if array.dtype == object:
            pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
            flat = [np.nan if v is None or v is pandas_na else v for v in array.ravel()]
            if not any(isinstance(value, str | bytes) for value in flat):
                array = np.array(flat, float).reshape(array.shape)
        if array.dtype.kind in "biuf":
            return array.astype(np.float64, copy=False)
        cause = "it holds text, times or other objects"
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        cause = str(error)
    raise InvalidRequestError(f"`{argument}` must be rows of numbers, all of one length: {cause}")
