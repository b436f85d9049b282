"""Finds and converts the columns of a pandas or Polars frame.

pandas is never imported here: a caller that passes its frames has imported it already.
"""

import sys
from typing import Any

import numpy as np
import polars as pl

from sensorserve.client.errors import InvalidRequestError
from sensorserve.client.values import category_indices, check_whole_numbers
from sensorserve.common.arrays import Float64Array
from sensorserve.common.units import names_and_units, same_unit
from sensorserve.model.card import ModelCard
from sensorserve.tables.table import Field, Table

_TRANSPOSE_ROWS = 2048  # A block of this many rows stays in the CPU's cache.


def frame_readings(frame: Any, headers: Table, card: ModelCard, argument: str) -> Float64Array:
    """Returns [rows, inputs], matching the columns by name and checking their units.

    An input that is no column may be a level of a pandas index, as an asset's id often is.
    """
    columns, levels = [], index_levels(frame, named=True)
    for column in card.inputs:
        if len(positions := find_positions(headers, column.name)) == 1:
            values, unit = column_at(frame, positions[0]), headers.fields[positions[0]].unit
        elif not positions and column.name in levels:
            values, unit = levels[column.name].to_series(), None
        else:
            listed = ", ".join(repr(field.header) for field in headers.fields[:30])
            count = "more than one column" if positions else "no column"
            raise InvalidRequestError(f"`{argument}` has {count} {column.name!r}. It has {listed}.")
        if not same_unit(unit, column.unit):
            raise InvalidRequestError(
                f"`{argument}` has {column.name} in {unit}, but the model takes {column.unit}."
            )
        if column.labels:
            columns.append(category_indices(values, column, card, argument))
            continue
        columns.append(_as_floats(values, argument))
        if column.type == "integer":
            dtype = str(values.dtype).lower()
            source = np.dtype(dtype if dtype in ("float16", "float32") else "float64")
            check_whole_numbers(columns[-1], source, column, card, argument)
    readings = np.empty((len(frame), len(columns)))
    for first in range(0, len(frame), _TRANSPOSE_ROWS):
        block = slice(first, first + _TRANSPOSE_ROWS)
        np.stack([values[block] for values in columns], axis=1, out=readings[block])
    return readings


def frame_headers(frame: Any) -> Table:
    """Returns an empty table with the frame's headers, to look names up as in a file."""
    headers, no_values = [str(name).strip() for name in frame.columns], pl.Series()
    fields = [
        Field(name=name, header=header, unit=unit, kind="empty", values=no_values)
        for header, (name, unit) in zip(headers, names_and_units(headers), strict=True)
    ]
    return Table("The frame", fields, [])


def find_positions(headers: Table, name: str) -> list[int]:
    """Returns the columns with exactly this header or, if there is none, the one it matches."""
    exact = [i for i, field in enumerate(headers.fields) if field.header == name]
    match = None if exact else headers.get(name)
    return exact or [i for i, field in enumerate(headers.fields) if field is match]


def column_at(frame: Any, position: int) -> Any:
    """Returns a column, as a series of the frame's own library."""
    return frame.to_series(position) if isinstance(frame, pl.DataFrame) else frame.iloc[:, position]


def index_levels(frame: Any, *, named: bool = False) -> dict[Any, Any]:
    """Returns the levels of a pandas index, by name. One with no name goes by its position."""
    if isinstance(frame, pl.DataFrame):
        return {}
    return {
        i if name is None else name: frame.index.get_level_values(i)
        for i, name in enumerate(frame.index.names)
        if name is not None or not named
    }


def as_polars(column: Any) -> pl.Series:
    """Converts a pandas column or index without pyarrow, which may not be installed."""
    if isinstance(column, pl.Series):
        return column
    if isinstance(column.dtype, sys.modules["pandas"].PeriodDtype):
        return pl.Series(column.array.to_timestamp().to_numpy("datetime64[us]"))
    if column.dtype.kind in "mM":  # A time with a zone becomes UTC.
        times = pl.Series(column.to_numpy(f"{column.dtype.kind}8[us]"))
        return times.dt.replace_time_zone("UTC") if getattr(column.dtype, "tz", None) else times
    if column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy(float, na_value=np.nan), nan_to_null=True)
    texts = [None if null else str(cell) for cell, null in zip(column, column.isna(), strict=True)]
    return pl.Series(texts, dtype=pl.String)


def _as_floats(column: Any, argument: str) -> Float64Array:
    if isinstance(column, pl.Series):
        if column.dtype.is_numeric() or column.dtype == pl.Boolean or not column.count():
            return column.cast(pl.Float64).to_numpy()
    else:
        pandas = sys.modules["pandas"]
        if isinstance(column.dtype, pandas.CategoricalDtype):
            column = column.astype(object)
        inferred = pandas.api.types.infer_dtype(column) if column.dtype == object else ""
        numeric = inferred in (
            *("floating", "integer", "integer-na", "mixed-integer-float", "decimal", "boolean"),
        )
        if column.dtype.kind in "biuf" or numeric or column.isna().all():
            return np.asarray(column.to_numpy(float, na_value=np.nan))
    raise InvalidRequestError(
        f"In `{argument}`, the column {column.name!r} holds {column.dtype}, not numbers. Convert "
        "it, with a null for each missing reading."
    )
