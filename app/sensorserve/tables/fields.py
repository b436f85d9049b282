"""Turns a grid's columns of text into named, typed fields."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from sensorserve.missing import mark_missing
from sensorserve.tables.cells import MISSING
from sensorserve.tables.grid import LINE, Grid
from sensorserve.tables.numbers import decimal_marks, to_numbers
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import Field, Table
from sensorserve.tables.timestamps import are_timestamps, fits_format
from sensorserve.tables.units import names_and_units


def sentinels(missing: Iterable[str]) -> list[float]:
    """Returns the values of --missing that are finite numbers, sorted."""
    values = pl.Series(list(missing), dtype=pl.String).str.replace(",", ".")
    return sorted(
        {v for v in values.cast(pl.Float64, strict=False).drop_nulls() if math.isfinite(v)}
    )


def unparsed_table(source: str, grid: Grid, options: ReadOptions) -> Table:
    """Moves the grid's columns into fields. Numbers that are written as text stay text."""
    cells = [grid.cells.drop_in_place(name) for name in grid.cells.columns if name != LINE]
    timed, fields = _holding_timestamps(cells, options.time_format), []
    for values, header, unit_row, (name, unit) in zip(
        cells, grid.headers, grid.units, names_and_units(grid.headers), strict=True
    ):
        field = Field(name=name, header=header, unit=unit_row or unit, kind="text", values=values)
        if not values.count():
            field = replace(field, kind="empty")
        elif values.name in timed:
            field = replace(field, kind="time")
        elif values.dtype != pl.String:
            field = replace(field, kind="number")
        if header or field.kind != "empty":
            fields.append(field)
    return with_roles(Table(source, fields, grid.notes, None, grid.warnings), options)


def with_roles(table: Table, options: ReadOptions) -> Table:
    """Applies --unit, --ignore and --asset-column to the columns that the table has."""
    changed: dict[int, Field] = {}

    def change(name: str | None, **how: Any) -> None:
        if name and (found := table.get(name)):
            changed[id(found)] = replace(changed.get(id(found), found), **how)

    for name, unit in options.units.items():
        change(name, unit=unit)
    for name in options.ignore:
        change(name, role="ignored")
    if options.asset_column and (asset := table.get(options.asset_column)):
        change(options.asset_column, role="asset", kind="text", values=as_labels(asset.values))
    return replace(table, fields=[changed.get(id(field), field) for field in table.fields])


def as_labels(values: pl.Series) -> pl.Series:
    return values if values.dtype == pl.String else values.cast(pl.String).str.strip_suffix(".0")


def _holding_timestamps(columns: list[pl.Series], time_format: str | None) -> set[str]:
    samples = {c.name: c.drop_nulls().head(200) for c in columns if c.dtype == pl.String}
    found = are_timestamps(pl.concat([pl.Series(dtype=pl.String), *samples.values()]))
    timed, start = set(), 0
    for name, sample in samples.items():
        if 2 * found.slice(start, len(sample)).sum() > len(sample) or fits_format(
            sample, time_format
        ):
            timed.add(name)
        start += len(sample)
    return timed


@dataclass(frozen=True)
class FieldParser:
    """Parses one file's fields. Their decimal marks are evidence for each other."""

    source: str
    options: ReadOptions
    decimal: str | None  # What the format suggests.

    def parse(self, fields: list[Field], lines: Iterable[pl.Series]) -> list[Field]:
        """Empties `fields` as it goes, which frees their text. Each has its own `lines`."""
        marks = [decimal_marks(f.values) if _is_unparsed(f) else set() for f in fields]
        in_file = set().union(*marks) or set(self.decimal or "")
        markers, parsed = sentinels(self.options.missing), []
        for own, places in zip(marks, lines, strict=False):
            field = fields.pop(0)
            if _is_unparsed(field):
                proven = own or in_file
                mark = self.options.decimal or (next(iter(proven)) if len(proven) == 1 else None)
                field = self._parse_text(field, mark, places)
            if field.kind == "number":
                values = pl.Series(mark_missing(field.values.to_numpy(), markers))
                field = replace(field, values=values.set(~values.is_finite(), None))
            parsed.append(field)
        return parsed

    def _parse_text(self, field: Field, mark: str | None, lines: pl.Series) -> Field:
        text, options = field.values, self.options
        if options.missing:
            text = text.set(text.is_in(list(options.missing)).fill_null(False), None)
        forced = options.decimal is not None
        found = to_numbers(text, mark, forced=forced, lenient=options.bad_cells_missing)
        if not found.values.count():
            if text.str.contains(f"(?i)^{MISSING}$").all():
                return replace(field, kind="empty")
            if not found.mixed_units:
                return field
            mixed = (
                f"{self.source}: the column {field.name!r} is in several units: "
                f"{' and '.join(found.mixed_units)}. Export it in one, since nothing is converted."
            )
            return replace(field, mixed_units=found.mixed_units, fault=mixed)
        fault = field.fault
        if found.ambiguity:
            row, why = found.ambiguity
            place = f"{self.source}, line {lines[row]}"
            fault = f"{place}: {text[row][:40]!r} in column {field.name!r} {why}"
        unit = field.unit or found.unit
        return replace(
            field, kind="number", values=found.values, unit=unit, words=found.words, fault=fault
        )


def _is_unparsed(field: Field) -> bool:
    return field.kind == "text" and field.role != "asset"
