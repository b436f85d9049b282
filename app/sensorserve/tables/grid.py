"""Holds a table's cells before they are parsed as numbers, and drops rows that are not data."""

from dataclasses import dataclass

import polars as pl

from sensorserve.tables.cells import MISSING
from sensorserve.tables.layout import Layout

LINE = "line"  # The frame's column of line numbers. The cells' columns are "0", "1", …
_SUMMARY = (
    r"(?i)^(?:(?:grand |sub)?totals?|sum(?:me)?|average|avg|mean|median|min(?:imum)?|max(?:imum)?"
    r"|count|std\.? ?(?:dev)?|mittelwert|gesamt):?$"
)
_FOOTER_ROWS = 20


@dataclass(frozen=True)
class Grid:
    headers: list[str]
    units: list[str]
    cells: pl.DataFrame
    notes: list[str]
    decimal: str | None = "."  # What the format suggests, where the numbers leave it open.


def make_grid(layout: Layout, cells: pl.DataFrame, notes: list[str], decimal: str | None) -> Grid:
    """Builds a Grid from the header, the unit row and the data rows, and adds to `notes`.

    `cells` has the rows from layout.start on, stripped, with null for an empty cell.
    """
    width = cells.width - 1
    headers, units = (
        [" ".join(cell.split()) for cell in (row.cells if row else [])] + [""] * width
        for row in (layout.names, layout.units)
    )
    headers[0] = headers[0].removeprefix("# ")
    units = ["" if unit == "-" else unit.strip("[]") for unit in units]
    units = [unit[1:-1] if unit[:1] + unit[-1:] == "()" else unit for unit in units]
    if layout.names is None:
        notes.append("There is no header, so the columns are column_1, column_2 and so on.")
    elif layout.names.line > 1 or layout.units:
        also = f", and the units on line {layout.units.line}" if layout.units else ""
        notes.append(f"The names are on line {layout.names.line}{also}.")
    cells = _drop_non_data_rows(cells, layout, notes)
    return Grid(headers[:width], units[:width], cells, notes, decimal)


def _drop_non_data_rows(cells: pl.DataFrame, layout: Layout, notes: list[str]) -> pl.DataFrame:
    columns = [pl.col(name) for name in cells.columns if name != LINE]
    filled = pl.sum_horizontal(column.is_not_null() for column in columns)
    first = pl.coalesce(columns)
    is_text = first.str.contains(r"^[^\d+\-.,−]") & ~first.str.contains(f"(?i)^{MISSING}$")  # noqa: RUF001
    near_end = pl.int_range(pl.len()).reverse() < _FOOTER_ROWS
    summary = first.str.contains(_SUMMARY)
    tests = {
        "a comment or footer": is_text
        & (first.str.starts_with("#") | (filled == 1) & (len(columns) > 1)),
        "a summary": near_end & summary & (summary.sum() < pl.len() / 2),
    }
    for row in filter(None, (layout.names, layout.units)):
        same = [column == cell for column, cell in zip(columns, row.cells, strict=False) if cell]
        tests[f"a repeat of line {row.line}"] = pl.all_horizontal(same)
    found = cells.select(
        filled.eq(0).alias("blank"), **{k: v.fill_null(False) for k, v in tests.items()}
    )
    unwanted = found["blank"]
    for what in reversed(tests):
        lines = cells[LINE].filter(found[what] & ~unwanted)
        if len(lines):
            more = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
            notes.append(f"Passed over line {lines[0]}{more}: {what}.")
        unwanted |= found[what]
    return cells.filter(~unwanted) if unwanted.any() else cells
