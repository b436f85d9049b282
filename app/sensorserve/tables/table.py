"""Defines Table, Field and TagSeries, which hold a file's data after it is read."""

import difflib
import unicodedata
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
    steady: bool = False  # It is logged on change, so each value holds until the next.
    doubt: TableError | None = None  # Whether its values hold is unclear. A target needs none held.
    target_fault: TableError | None = None  # Raised only if its numbers are used as a target.

    def numbers(self) -> Float64Array:
        """Returns the values, with NaN for a missing one. Raises for timestamps or a `fault`."""
        if fault := self.fault or self.doubt:
            raise fault
        if self.kind == "time":
            raise TableError(f"The column {self.name!r} holds timestamps, not numbers.")
        if self.role == "asset" or self.discrete == "category":  # Its text was never parsed.
            return self.values.cast(pl.Float64, strict=False).to_numpy()
        if self.kind != "number":
            return np.full(len(self.values), np.nan)
        return self.values.to_numpy()

    def measured(self) -> "Field":
        """Returns the column without its held values, which are not measurements of a target."""
        values = self.values if self.held is None else self.values.set(pl.Series(self.held), None)
        fault = self.fault or self.target_fault
        return replace(self, values=values, held=None, steady=False, doubt=None, fault=fault)

    def take(self, rows: Indices) -> "Field":
        """Returns the column with only these rows, in this order."""
        held = None if self.held is None else self.held[rows]
        return replace(self, values=self.values.gather(rows), held=held)


@dataclass(frozen=True)
class Lines:
    """The file and the line that each row was read from."""

    sources: tuple[str, ...]
    numbers: pl.Series
    files: Indices | None = None  # Each row's position in `sources`, if there are several.

    @classmethod
    def joined(cls, parts: "Sequence[Lines | None]") -> "Lines | None":
        """Returns the parts' lines one after another, or None unless every part has them."""
        known = [part for part in parts if part]
        if len(known) < len(parts) or len(known) == 1:
            return parts[0] if len(parts) == 1 else None
        sources, files = tuple[str, ...](), []
        for part in known:
            within = np.zeros(len(part.numbers), np.intp) if part.files is None else part.files
            files.append(within + len(sources))
            sources += part.sources
        numbers = pl.concat(part.numbers.cast(pl.Int64) for part in known)
        return cls(sources, numbers, np.concatenate(files))

    def take(self, rows: Indices) -> "Lines":
        """Returns the lines of only these rows, in this order."""
        files = None if self.files is None else self.files[rows]
        return Lines(self.sources, self.numbers.gather(rows), files)

    def describe(self, one: int, other: int) -> str:
        """Returns where two rows are, as in "lab.csv, lines 3 and 7"."""
        first, second = self.numbers.gather([one, other])
        names = [self.sources[0 if self.files is None else self.files[r]] for r in (one, other)]
        if names[0] == names[1]:
            return f"{names[0]}, lines {first} and {second}"
        return f"{names[0]}, line {first}, and {names[1]}, line {second}"


@dataclass(frozen=True)
class Table:
    """Named columns of one length, with each row's time if a column holds it."""

    source: str  # What messages call it, usually the file's path.
    fields: list[Field]
    notes: list[str]  # What the reader decided or skipped.
    timeline: Timeline | None = None
    file_columns: frozenset[str] = frozenset()  # The names before pivoting, in lower case.
    lines: Lines | None = None  # A pivoted table has none.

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
        fields, lines = [f.take(rows) for f in self.fields], self.lines and self.lines.take(rows)
        return replace(self, fields=fields, timeline=timeline, lines=lines)

    def get(self, name: str) -> Field | None:
        """Returns the one column with this name or whole header, or None.

        If there is no exact match it ignores case and Unicode form, and then a final word "Value".
        """
        for fold in (str, fold_name, lambda text: fold_name(VALUE_WORD.sub("", text)) or text):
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
    lines: Lines | None = None

    def without_held(self) -> "TagSeries":
        """Returns the series without the values that only fill a wide table's empty cells."""
        if self.field.held is None:
            return self
        rows = np.flatnonzero(~self.field.held)
        codes, lines = (
            tuple(q.take(rows) for q in self.quality),
            self.lines and self.lines.take(rows),
        )
        field = replace(self.field.take(rows), held=None)
        return TagSeries(field, self.timeline.take(rows), self.asset, codes, lines)


def fold_name(name: str) -> str:
    """Returns the name in one case and one Unicode form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFD", name).casefold()


def series_of(table: Table, timeline: Timeline, quality: Sequence[Field] = ()) -> list[TagSeries]:
    """Splits a table, whose rows have these times, into a series for each column and asset."""
    fields, series = [field for field in table.fields if field.role != "asset"], []
    for asset, rows in rows_by_asset(table).items() if fields else ():
        times, codes = timeline.take(rows), tuple(column.take(rows) for column in quality)
        lines = table.lines and table.lines.take(rows)
        series += [TagSeries(field.take(rows), times, asset, codes, lines) for field in fields]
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
