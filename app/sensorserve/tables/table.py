"""Defines Table and Field, which hold a file's columns after it is read.

Defines the series of a file in which each tag has its own times.
"""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import polars as pl

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.common.units import VALUE_WORD
from sensorserve.tables.errors import TableError
from sensorserve.tables.time.timeline import Timeline

MAX_COLUMNS = 2000
OTHER_FILES = " (with the other files)"
CELL_BYTES = 24  # The least that a cell takes in memory, as text and then as a number.


@dataclass(frozen=True, kw_only=True)
class Field:
    """One column. A numeric one's `values` are floats, with null for missing; others stay text."""

    name: str
    header: str  # As the file has it, unit and all.
    unit: str | None
    kind: Literal["number", "time", "text", "empty"]
    values: pl.Series
    words: Mapping[str, int] = field(default_factory=dict)  # Text read as missing, with counts.
    fault: str | None = None  # Why its numbers cannot be trusted. It matters only if it is used.
    mixed_units: tuple[str, ...] = ()  # Why numbers with units were left as text.
    role: Literal["ignored", "asset", "time"] | None = None  # As the user gave it.
    held: Mask | None = None  # On a grid, the rows that only repeat an earlier value.

    def numbers(self) -> Float64Array:
        """Returns the values, with NaN for a missing one. Refuses timestamps, or a `fault`."""
        if self.fault:
            raise TableError(self.fault)
        if self.kind == "time":
            raise TableError(f"The column {self.name!r} holds timestamps, not numbers.")
        if self.kind != "number":
            return np.full(len(self.values), np.nan)
        return self.values.to_numpy()

    def measured(self) -> "Field":
        """Returns it without held values, which must not pass for a target's true ones."""
        if self.held is None:
            return self
        return replace(self, values=self.values.set(pl.Series(self.held), None), held=None)

    def take(self, rows: Indices) -> "Field":
        held = None if self.held is None else self.held[rows]
        return replace(self, values=self.values.gather(rows), held=held)


@dataclass(frozen=True)
class Table:
    source: str
    fields: list[Field]
    notes: list[str]  # What the reader decided or passed over.
    timeline: Timeline | None = None
    warnings: list[str] = field(default_factory=list)  # What it may have got wrong.
    file_columns: frozenset[str] = frozenset()  # Before it was pivoted, in lower case.

    @property
    def rows(self) -> int:
        return len(self.fields[0].values)

    @property
    def assets(self) -> pl.Series | None:
        """Each row's asset, if --asset-column names a column."""
        return next((f.values.fill_null("") for f in self.fields if f.role == "asset"), None)

    def take(self, rows: Indices) -> "Table":
        timeline = self.timeline and self.timeline.take(rows)
        return replace(self, fields=[field.take(rows) for field in self.fields], timeline=timeline)

    def get(self, name: str) -> Field | None:
        """Returns the one column with this name or whole header, or None.

        If there is no exact match it ignores case, and then a last word "Value".
        """
        if len(exact := [f for f in self.fields if name in (f.name, f.header)]) == 1:
            return exact[0]
        for fold in (str.casefold, lambda text: VALUE_WORD.sub("", text).casefold() or text):
            found = [f for f in self.fields if fold(name) in (fold(f.name), fold(f.header))]
            if len(found) == 1:
                return found[0]
        return None

    def find(self, name: str) -> Field:
        if found := self.get(name):
            return found
        if name.casefold() in self.file_columns:
            raise TableError(
                f"{self.source} has no column {name!r} once its tags are side by side. To keep "
                "a label, give it to --asset-column; for a result, give its tag."
            )
        names = [each.name for each in self.fields]
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
        listed = ", ".join(map(repr, names[:30])) + (", …" if len(names) > 30 else "")
        raise TableError(
            f"{self.source} has no column {name!r}; the nearest is {nearest!r}. It has {listed}."
        )


def number_table(columns: Mapping[str, Sequence[float]]) -> Table:
    """Returns a table of these numbers, in which NaN is missing."""
    values = {
        name: pl.Series(each, dtype=pl.Float64).fill_nan(None) for name, each in columns.items()
    }
    fields = [
        Field(name=k, header=k, unit=None, kind="number", values=v) for k, v in values.items()
    ]
    return Table("The tags", fields, [])


def rows_by_label(labels: Sequence[pl.Series]) -> dict[tuple[str, ...], Indices]:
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


def rows_by_asset(table: Table) -> dict[str, Indices]:
    if table.assets is None:
        return {"": np.arange(table.rows)}
    return {asset: rows for (asset,), rows in rows_by_label([table.assets]).items()}
