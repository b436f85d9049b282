"""Defines Table, Field and TagSeries, which hold a file's data after it is read."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import polars as pl

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.common.units import VALUE_WORD
from sensorserve.tables.errors import TableError
from sensorserve.tables.time.timeline import Timeline
from sensorserve.tables.time.timestamps import Seconds

MAX_COLUMNS = 2000
OTHER_FILES = " (with the other files)"  # Ends the source of a table made from several files.


@dataclass(frozen=True, kw_only=True)
class Field:
    """One column. A numeric one's `values` are floats, with null for missing; others stay text."""

    name: str
    header: str  # As the file has it, with any unit.
    unit: str | None = None
    kind: Literal["number", "time", "text", "empty"]
    values: pl.Series
    missing_words: Mapping[str, int] = field(default_factory=dict)  # Text read as missing; counts.
    fault: TableError | None = None  # Raised only if the column's numbers are used.
    mixed_units: tuple[str, ...] = ()  # As in "850 W" and "1.05 kW". The values stay text.
    role: Literal["ignored", "asset", "time"] | None = None
    # What a model takes it for. Such a column is never averaged, and a category is always text.
    discrete: Literal["category", "integer"] | None = None
    held: Mask | None = None  # After resampling, the rows that only repeat an earlier value.

    def numbers(self) -> Float64Array:
        """Returns the values, with NaN for a missing one. Raises for timestamps or a `fault`."""
        if self.fault:
            raise self.fault
        if self.kind == "time":
            raise TableError(f"The column {self.name!r} holds timestamps, not numbers.")
        if self.role == "asset" or self.discrete == "category":  # Its text was never parsed.
            return self.values.cast(pl.Float64, strict=False).to_numpy()
        if self.kind != "number":
            return np.full(len(self.values), np.nan)
        return self.values.to_numpy()

    def measured(self) -> "Field":
        """Returns the column without its held values, which are not measurements of a target."""
        if self.held is None:
            return self
        return replace(self, values=self.values.set(pl.Series(self.held), None), held=None)

    def take(self, rows: Indices) -> "Field":
        """Returns the column with only these rows, in this order."""
        held = None if self.held is None else self.held[rows]
        return replace(self, values=self.values.gather(rows), held=held)


@dataclass(frozen=True)
class Table:
    """Named columns of one length, with each row's time if a column holds it."""

    source: str  # What messages call it, usually the file's path.
    fields: list[Field]
    notes: list[str]  # What the reader decided or skipped.
    timeline: Timeline | None = None
    warnings: list[str] = field(default_factory=list)  # What it may have got wrong.
    file_columns: frozenset[str] = frozenset()  # The names before pivoting, in lower case.

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.fields[0].values)

    @property
    def assets(self) -> pl.Series | None:
        """Each row's asset, if there is an asset column."""
        return next((f.values.fill_null("") for f in self.fields if f.role == "asset"), None)

    def take(self, rows: Indices) -> "Table":
        """Returns the table with only these rows, in this order."""
        timeline = self.timeline and self.timeline.take(rows)
        return replace(self, fields=[field.take(rows) for field in self.fields], timeline=timeline)

    def get(self, name: str) -> Field | None:
        """Returns the one column with this name or whole header, or None.

        If there is no exact match it ignores case, and then a final word "Value".
        """
        for fold in (str, str.casefold, lambda text: VALUE_WORD.sub("", text).casefold() or text):
            matches = [f for f in self.fields if fold(name) in (fold(f.name), fold(f.header))]
            if len(matches) == 1:
                return matches[0]
        return None

    def find(self, name: str) -> Field:
        """Returns the column as `get` does, or raises a TableError with the nearest name."""
        if column := self.get(name):
            return column
        if name.casefold() in self.file_columns:
            raise TableError(
                f"{self.source} has no column {name!r} after it is pivoted to one column per tag.",
                hint="To keep a label, give it to --asset-column; for a result, give its tag.",
            )
        names = [field.name for field in self.fields]
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
        listed = ", ".join(map(repr, names[:30])) + (", …" if len(names) > 30 else "")
        raise TableError(
            f"{self.source} has no column {name!r}; the nearest is {nearest!r}. It has {listed}."
        )


@dataclass(frozen=True)
class TagSeries:
    """One tag's values at their own times, for one asset in one file, before resampling."""

    field: Field
    timeline: Timeline
    asset: str = ""
    quality: tuple[Field, ...] = ()  # Columns of text, with a quality code for each value.


def series_of(table: Table, timeline: Timeline, quality: Sequence[Field] = ()) -> list[TagSeries]:
    """Splits a table, whose rows have these times, into a series for each column and asset."""
    fields, series = [field for field in table.fields if field.role != "asset"], []
    for asset, rows in rows_by_asset(table).items() if fields else ():
        times, codes = timeline.take(rows), tuple(column.take(rows) for column in quality)
        series += [TagSeries(field.take(rows), times, asset, codes) for field in fields]
    return series


def number_table(columns: Mapping[str, Sequence[float]]) -> Table:
    """Returns a table of these numbers, in which NaN is missing."""
    series = (
        pl.Series(name, values, pl.Float64).fill_nan(None) for name, values in columns.items()
    )
    fields = [Field(name=s.name, header=s.name, kind="number", values=s) for s in series]
    return Table("The tags", fields, [])


def numbered_frame(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Returns a frame of these columns, named "0", "1" and so on."""
    return pl.DataFrame(column.alias(str(i)) for i, column in enumerate(columns))


def rows_by_label(labels: Sequence[pl.Series]) -> dict[tuple[str, ...], Indices]:
    """Returns the rows of each combination of labels, sorted by the labels."""
    frame = numbered_frame(labels)
    groups = frame.with_row_index("row").group_by(frame.columns).agg("row").sort(frame.columns)
    members = (rows.to_numpy().astype(np.intp) for rows in groups["row"])
    return dict(zip(groups.drop("row").iter_rows(), members, strict=True))


def rows_by_asset(table: Table) -> dict[str, Indices]:
    """Returns each asset's rows. With no asset column, all belong to the asset ""."""
    if table.assets is None:
        return {"": np.arange(table.rows)}
    return {asset: rows for (asset,), rows in rows_by_label([table.assets]).items()}


def steps_within_assets(table: Table, seconds: Seconds) -> Seconds:
    """Returns the seconds between each asset's successive rows, in time order."""
    ordered = (np.sort(seconds[rows]) for rows in rows_by_asset(table).values())
    return np.concatenate([np.diff(times[~np.isnan(times)]) for times in ordered])
