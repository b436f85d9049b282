"""Joins the parts of one column that several tables hold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from sensorserve.tables.table import Field, Table
from sensorserve.tables.units import same_unit


def join_fields(parts: Sequence[Field | None], tables: Sequence[Table]) -> Field:
    """Concatenates each table's part. The column is missing where a table has none."""
    found = [part for part in parts if part]
    kind = min((part.kind for part in found), key=("number", "time", "text", "empty").index)
    unit = next((part.unit for part in found if part.unit), None)
    fault = next((part.fault for part in found if part.fault), None)
    values, held, words = [], [], Counter[str]()
    for part, table in zip(parts, tables, strict=True):
        if part and not same_unit(part.unit, unit):
            fault = fault or unit_mismatch(table, part, unit, "an earlier file")
        if part and part.kind == kind:
            values.append(part.values if kind == "number" else part.values.cast(pl.String))
            words.update(part.words)
        else:
            dtype = pl.Float64 if kind == "number" else pl.String
            values.append(pl.Series(dtype=dtype).clear(table.rows))
        held.append(part.held if part and part.held is not None else np.zeros(table.rows, bool))
    return replace(
        found[0],
        kind=kind,
        unit=unit,
        values=pl.concat(values),
        words=words,
        fault=fault,
        held=np.concatenate(held) if any(each.any() for each in held) else None,
    )


def unit_mismatch(table: Table, field: Field, unit: str | None, other: str) -> str:
    return (
        f"{table.source} has {field.name!r} in {field.unit}, but {other} has it in {unit}. "
        f"Convert it or, if they are the same unit, give --unit '{field.name}={unit}'."
    )
