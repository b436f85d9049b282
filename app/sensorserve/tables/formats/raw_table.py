"""Holds a table's cells before they are parsed as numbers, and drops rows that are not data."""

from dataclasses import dataclass

import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING
from sensorserve.tables.formats.header import Layout
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.time.timestamps import are_timestamps

LINE = "line"  # The frame's column of line numbers. The cells' columns are "0", "1", …
CELL_COUNT = "cells"  # From a text file: the row's count of cells, if it has too many.
_SUMMARY = (
    r"(?i)^(?:(?:grand |sub)?totals?|sum(?:me)?|average|avg|mean|median|min(?:imum)?|max(?:imum)?"
    r"|count|std\.? ?(?:dev)?|mittelwert|gesamt):?$"
)
_SUMMARY_ROWS = 20  # A row such as "Average" counts as a summary only this near the end.
_TAIL_ROWS = 400  # The last rows, which are searched for a footer.


@dataclass(frozen=True)
class RawTable:
    """A file's headers, units and rows of data, before its text is parsed."""

    headers: list[str]
    units: list[str]
    cells: pl.DataFrame
    notes: list[str]
    decimal: str | None = "."  # The format's usual decimal mark, for numbers that fit either.


def make_raw_table(
    layout: Layout, cells: pl.DataFrame, options: ReadOptions, decimal: str | None
) -> RawTable:
    """Builds a RawTable from the header, the unit row and the data rows.

    `cells` has the rows from layout.start on, stripped, with null for an empty cell.
    """
    width, notes = cells.drop(LINE, CELL_COUNT, strict=False).width, []
    headers, units = (
        [" ".join(cell.split()) for cell in (row.cells if row else [])] + [""] * width
        for row in (layout.names, layout.units)
    )
    if layout.joined_names:
        headers = [" ".join(name.split()) for name in layout.joined_names] + [""] * width
    headers[0] = headers[0].removeprefix("# ")
    units = ["" if unit == "-" else unit.strip("[]") for unit in units]
    units = [unit[1:-1] if unit[:1] + unit[-1:] == "()" else unit for unit in units]
    if layout.names is None:
        notes.append("There is no header, so the columns are column_1, column_2 and so on.")
    elif layout.names.line > 1 or layout.units:
        also = f", and the units on line {layout.units.line}" if layout.units else ""
        where = "in several lines from" if layout.joined_names else "on"
        notes.append(f"The names are {where} line {layout.names.line}{also}.")
    cells = _drop_non_data_rows(cells, layout, options, notes)
    if CELL_COUNT in cells.columns:
        for line, count in cells.select(LINE, CELL_COUNT).drop_nulls().head(1).iter_rows():
            raise TableError(
                f"line {line} has {count} cells, but the table has {width} columns. "
                "Quote any cell that holds the delimiter.",
                hint="Or check --delimiter and --header-line.",
            )
        cells = cells.drop(CELL_COUNT)
    return RawTable(headers[:width], units[:width], cells, notes, decimal)


def _drop_non_data_rows(
    cells: pl.DataFrame, layout: Layout, options: ReadOptions, notes: list[str]
) -> pl.DataFrame:
    """Returns the rows of data, and adds to `notes` what it skipped."""
    columns = [pl.col(name) for name in cells.columns if name not in (LINE, CELL_COUNT)]
    filled = pl.sum_horizontal(column.is_not_null() for column in columns)
    first = pl.coalesce(columns)
    rows_below = pl.int_range(pl.len()).reverse()
    named_total = first.str.contains(_SUMMARY)
    summary = named_total & (rows_below < _SUMMARY_ROWS) & (named_total.sum() < pl.len() / 2)
    comment = first.str.starts_with("#")
    if labelled := _has_labels(cells["0"]):  # Such as the assets #1 and #2.
        numeric = (column.str.contains(r"^[+-]?\d") for column in columns[1:])
        has_number = pl.any_horizontal(False, *numeric).fill_null(False)
        comment &= ~has_number | first.str.starts_with("# ")
    single_cell = (filled == 1) & (len(columns) > 1)
    footer = rows_below < _footer_rows(cells, options)
    tagged = pl.col(LINE).is_in(_tagged_lines(cells, options, labelled=labelled))
    is_data = pl.lit(False)  # A row that starts with a label, even one such as "#1" or "Max".
    for i, labels in options.categories_among(layout.names.cells if layout.names else []).items():
        is_data |= (columns[i].is_in(list(labels)) & (columns[i] == first)).fill_null(False)
    remark = _is_text(first) & (comment | single_cell) | footer & ~tagged
    tests = {
        "a comment or footer": remark & ~is_data,
        "a summary": summary & ~tagged & ~is_data,
    }
    if _holds_times(cells["0"], options):  # Then "High" or "Average" under the time is no sample.
        is_word = _is_text(columns[0]) & ~columns[0].str.contains(r"\d")
        leads = (is_word | (filled == 0)).fill_null(False).cum_min()
        tests["a summary"] |= is_word & (leads | named_total) & ~is_data
    for row in filter(None, (layout.names, layout.units)):
        same = [column == cell for column, cell in zip(columns, row.cells, strict=False) if cell]
        tests[f"a repeat of line {row.line}"] = pl.all_horizontal(same)
    blank = filled.eq(0) & (pl.col(CELL_COUNT).is_null() if CELL_COUNT in cells.columns else True)
    matches = cells.select(blank=blank, **{k: v.fill_null(False) for k, v in tests.items()})
    unwanted = matches["blank"]
    for what in reversed(tests):
        lines = cells[LINE].filter(matches[what] & ~unwanted)
        if len(lines):
            more = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
            notes.append(f"Skipped line {lines[0]}{more}: {what}.")
        unwanted |= matches[what]
    return cells.filter(~unwanted) if unwanted.any() else cells


def _is_text(cell: pl.Expr) -> pl.Expr:
    return cell.str.contains(r"^[^\d+\-.,−]") & ~cell.str.contains(f"(?i)^{MISSING}$")  # noqa: RUF001


def _holds_times(column: pl.Series, options: ReadOptions) -> bool:
    sample = column.head(_TAIL_ROWS).drop_nulls()
    return bool(2 * are_timestamps(sample, options.time_format).sum() > len(sample))


def _has_labels(column: pl.Series) -> bool:
    """Returns whether the column holds names, not numbers or times that a # comments out."""
    sample = column.head(10_000).drop_nulls()
    hashed = sample.str.starts_with("#")
    words = sample.filter(~hashed).str.contains(r"^\pL")
    words &= ~are_timestamps(sample.filter(~hashed))
    return bool(2 * hashed.sum() > len(sample) or 2 * words.sum() > len(words))


def _tagged_lines(cells: pl.DataFrame, options: ReadOptions, *, labelled: bool) -> list[int]:
    """Returns the last lines that start with a tag and a time. They are data, not a footer."""
    tail = cells.tail(_TAIL_ROWS)
    name, *others = tail.drop(LINE, CELL_COUNT, strict=False)[:, :4]
    timed = (
        are_timestamps(column, options.time_format) | column.str.contains(r"^1\d{9}")
        for column in (name, *others)
    )
    first, *later = (column.fill_null(False) for column in timed)
    has_time = next((column for column in later if 2 * column.sum() > len(tail)), None)
    if has_time is None or 2 * first.sum() > len(tail):
        return []
    if not labelled:
        has_time &= name.is_duplicated() | ~name.str.contains(_SUMMARY)
    return tail[LINE].filter(has_time).to_list()


def _footer_rows(cells: pl.DataFrame, options: ReadOptions) -> int:
    """Counts the last rows that start with text, where the data has a timestamp or a number."""
    tail = cells.tail(_TAIL_ROWS).drop(LINE, CELL_COUNT, strict=False)
    key = next((column for column in tail if 2 * column.count() > len(tail)), None)
    if key is None:
        return 0
    first = tail.select(pl.coalesce(pl.all())).to_series()
    is_time = are_timestamps(key, options.time_format)
    is_text = _is_text(pl.coalesce(key.name, *tail.columns)).fill_null(True)
    text_rows = tail.select(is_text).to_series() & ~is_time
    count = int(text_rows.reverse().cum_min().sum())
    body = len(tail) - count
    if not count or not body or 2 * text_rows.head(body).sum() > body:
        return 0
    if 2 * is_time.sum() > body:
        return count
    # Among numbers, a word may be a missing reading. A summary or a blank line marks a footer.
    after_blank = cells[LINE].tail(len(tail)).diff() > 1
    starts = (first.is_null() | first.str.contains(_SUMMARY) | after_blank).tail(count).arg_true()
    return count - starts[0] if len(starts) else 0
