"""Defines the series of a file in which each tag has its own times."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.tables.table import Field, Table
from sensorserve.tables.timeline import Timeline


@dataclass(frozen=True)
class Series:
    """One tag's values, for one asset, in one file."""

    field: Field
    timeline: Timeline
    asset: str = ""
    quality: tuple[Field, ...] = ()  # As text, with a code for each value.


def rows_by_label(labels: Sequence[pl.Series]) -> dict[tuple[str, ...], NDArray[np.intp]]:
    """Returns the rows of each combination of labels, sorted by the labels."""
    keys = [str(i) for i in range(len(labels))]
    frame = pl.DataFrame(dict(zip(keys, labels, strict=True))).with_row_index("row")
    groups = frame.group_by(keys).agg("row").sort(keys)
    return dict(
        zip(
            groups.select(keys).iter_rows(),
            (r.to_numpy().astype(np.intp) for r in groups["row"]),
            strict=True,
        )
    )


def rows_by_asset(table: Table) -> dict[str, NDArray[np.intp]]:
    if table.assets is None:
        return {"": np.arange(table.rows)}
    return {asset: rows for (asset,), rows in rows_by_label([table.assets]).items()}


def series_of(table: Table, timeline: Timeline, quality: Sequence[Field] = ()) -> list[Series]:
    """Returns the columns of a table whose rows have these times."""
    if not table.fields:
        return []
    fields = [field for field in table.fields if field.role != "asset"]
    found = []
    for asset, rows in rows_by_asset(table).items():
        times, codes = timeline.take(rows), tuple(each.take(rows) for each in quality)
        found += [Series(field.take(rows), times, asset, codes) for field in fields]
    return found
