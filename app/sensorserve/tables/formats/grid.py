"""Holds a table's cells before they are parsed as numbers, and drops rows that are not data."""

from dataclasses import dataclass, field

import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING
from sensorserve.tables.formats.header import Layout
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.time.timestamps import are_timestamps

LINE = "line"  # The frame's column of line numbers. The cells' columns are "0", "1", …
CELLS = "cells"  # Until the Grid is made: how many cells a row has, if that is too many.
_SUMMARY = (
    r"(?i)^(?:(?:grand |sub)?totals?|sum(?:me)?|average|avg|mean|median|min(?:imum)?|max(?:imum)?"
    r"|count|std\.? ?(?:dev)?|mittelwert|gesamt):?$"
)
_FOOTER_ROWS = 20
_LEGEND_ROWS = 200


@dataclass(frozen=True)
class Grid:
    headers: list[str]
    units: list[str]
    cells: pl.DataFrame
    notes: list[str]
    decimal: str | None = "."  # What the format suggests, where the numbers leave it open.
    warnings: list[str] = field(default_factory=list)


def make_grid(
    layout: Layout, cells: pl.DataFrame, options: ReadOptions, decimal: str | None
) -> Grid:
    """Builds a Grid from the header, the unit row and the data rows.

    `cells` has the rows from layout.start on, stripped, with null for an empty cell.
    """
    width, notes = cells.drop(LINE, CELLS, strict=False).width, []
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
    cells = _drop_non_data_rows(cells, layout, options, notes)
    if CELLS in cells.columns:
        for line, count in cells.select(LINE, CELLS).drop_nulls().head(1).iter_rows():
            raise TableError(
                f"line {line} has {count} cells, but the table has {width} columns. "
                "Quote any cell that holds the delimiter, or check --delimiter and --header-line."
            )
        cells = cells.drop(CELLS)
    return Grid(headers[:width], units[:width], cells, notes, decimal)


def _drop_non_data_rows(
    cells: pl.DataFrame, layout: Layout, options: ReadOptions, notes: list[str]
) -> pl.DataFrame:
    """Returns the rows of data, and adds to `notes` what it passed over."""
    columns = [pl.col(name) for name in cells.columns if name not in (LINE, CELLS)]
    filled = pl.sum_horizontal(column.is_not_null() for column in columns)
    first = pl.coalesce(columns)
    near_end = pl.int_range(pl.len()).reverse() < _FOOTER_ROWS
    summary = first.str.contains(_SUMMARY)
    comment = first.str.starts_with("#")
    if labelled := _has_labels(cells["0"]):  # Such as the assets #1 and #2.
        numeric = (column.str.contains(r"^[+-]?\d") for column in columns[1:])
        comment &= ~pl.any_horizontal(False, *numeric).fill_null(False) | first.str.starts_with(
            "# "
        )
    lone = (filled == 1) & (len(columns) > 1)
    footer = pl.int_range(pl.len()).reverse() < _footer_rows(cells, options)
    tagged = pl.col(LINE).is_in(_tagged_lines(cells, options, labelled=labelled))
    tests = {
        "a comment or footer": _is_text(first) & (comment | lone) | footer & ~tagged,
        "a summary": near_end & summary & (summary.sum() < pl.len() / 2) & ~tagged,
    }
    for row in filter(None, (layout.names, layout.units)):
        same = [column == cell for column, cell in zip(columns, row.cells, strict=False) if cell]
        tests[f"a repeat of line {row.line}"] = pl.all_horizontal(same)
    blank = filled.eq(0) & (pl.col(CELLS).is_null() if CELLS in cells.columns else True)
    found = cells.select(blank=blank, **{k: v.fill_null(False) for k, v in tests.items()})
    unwanted = found["blank"]
    for what in reversed(tests):
        lines = cells[LINE].filter(found[what] & ~unwanted)
        if len(lines):
            more = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
            notes.append(f"Passed over line {lines[0]}{more}: {what}.")
        unwanted |= found[what]
    return cells.filter(~unwanted) if unwanted.any() else cells


def _is_text(cell: pl.Expr) -> pl.Expr:
    return cell.str.contains(r"^[^\d+\-.,−]") & ~cell.str.contains(f"(?i)^{MISSING}$")  # noqa: RUF001


def _has_labels(column: pl.Series) -> bool:
    """Returns whether it holds names, rather than numbers or times that a # might comment out."""
    sample = column.head(10_000).drop_nulls()
    hashed = sample.str.starts_with("#")
    words = sample.filter(~hashed).str.contains(r"^\pL")
    words &= ~are_timestamps(sample.filter(~hashed))
    return bool(2 * hashed.sum() > len(sample) or 2 * words.sum() > len(words))


def _tagged_lines(cells: pl.DataFrame, options: ReadOptions, *, labelled: bool) -> list[int]:
    """Returns the last lines that have a name and then their time, as a long export's do."""
    tail = cells.tail(2 * _LEGEND_ROWS)
    name, *others = tail.drop(LINE, CELLS, strict=False)[:, :4]
    timed = (
        are_timestamps(column, options.time_format) | column.str.contains(r"^1\d{9}")
        for column in (name, *others)
    )
    first, *later = (each.fill_null(False) for each in timed)
    found = next((each for each in later if 2 * each.sum() > len(tail)), None)
    if found is None or 2 * first.sum() > len(tail):
        return []
    if not labelled:
        found &= name.is_duplicated() | ~name.str.contains(_SUMMARY)
    return tail[LINE].filter(found).to_list()


def _footer_rows(cells: pl.DataFrame, options: ReadOptions) -> int:
    """Counts the last rows that start with text, where the data has a timestamp or a number."""
    tail = cells.tail(2 * _LEGEND_ROWS).drop(LINE, CELLS, strict=False)
    key = next((column for column in tail if 2 * column.count() > len(tail)), None)
    if key is None:
        return 0
    first, is_time = (
        tail.select(pl.coalesce(pl.all())).to_series(),
        are_timestamps(key, options.time_format),
    )
    is_text = _is_text(pl.coalesce(key.name, *tail.columns)).fill_null(True)
    wordy = tail.select(is_text).to_series() & ~is_time
    count = int(wordy.reverse().cum_min().sum())
    body = len(tail) - count
    if not count or not body or 2 * wordy.head(body).sum() > body:
        return 0
    if 2 * is_time.sum() > body:
        return count
    # Among numbers, a word may be a missing reading. A summary or a blank line tells a footer.
    apart = cells[LINE].tail(len(tail)).diff() > 1
    starts = (first.is_null() | first.str.contains(_SUMMARY) | apart).tail(count).arg_true()
    return count - starts[0] if len(starts) else 0
