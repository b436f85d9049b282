"""Finds the header, the unit row and the first row of data among a file's first rows."""

import statistics
from dataclasses import dataclass

from sensorserve.tables.cells import Kind, kind_of
from sensorserve.tables.table import MAX_COLUMNS, TableError
from sensorserve.tables.units import is_unit

SAMPLE_ROWS = 400  # So at most half as many lines may precede the data.


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]  # Stripped, and without the empty ones at the end.


@dataclass(frozen=True)
class Layout:
    names: Row | None
    units: Row | None
    start: int  # The line of the first row of data.
    width: int


def make_row(line: int, cells: list[str]) -> Row:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    if len(cells) > MAX_COLUMNS:
        raise TableError(f"line {line} has {len(cells):,} columns; the limit is {MAX_COLUMNS:,}.")
    return Row(line, cells)


class _Sample:
    """A file's first non-blank rows. Only columns that hold values further down are counted."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        kinds = [[kind_of(cell) for cell in row.cells] for row in rows]
        valued = [each for each in kinds if "value" in each]
        if not valued:
            raise TableError(
                f"no row of data is in its first {SAMPLE_ROWS} lines. If its columns are not "
                "separated by commas, semicolons, tabs, bars or spaces, give --delimiter."
            )
        body = valued[len(valued) // 2 :]
        self.width = max(statistics.multimode(len(each) for each in body))
        columns = [[each[i] for each in body if i < len(each)] for i in range(self.width)]
        self.columns = [
            i
            for i, column in enumerate(columns)
            if 4 * column.count("value") > column.count("text")
        ]
        self._kinds = [[each[i] for i in self.columns if i < len(each)] for each in kinds]
        self._median_value_count = statistics.median_low(
            sum(each[i] == "value" for i in self.columns if i < len(each)) for each in body
        )

    def count(self, index: int, kind: Kind) -> int:
        return self._kinds[index].count(kind)

    def first_data_row(self) -> int:
        """Returns the index of the row where the data starts.

        That is the first row with the usual number of values, or an earlier one if the rows just
        before it look like data with gaps.
        """
        indices = range(len(self.rows))
        full = [i for i in indices if self.count(i, "value") >= self._median_value_count] or [
            len(indices) - 1
        ]
        start = next((i for i in full[:20] if not self.count(i, "text")), full[0])
        while start and self._could_be_data(start - 1):
            start -= 1
        return start

    def _could_be_data(self, index: int) -> bool:
        cells, text = self.rows[index].cells, self.count(index, "text")
        if len(cells) == 1 < self.width:  # A title, unless it follows the header.
            return not text and any(self.looks_like_header(i) for i in range(index))
        if text and set(cells) & {"TS", "RN", "Smp"}:  # A Campbell logger's header lines.
            return False
        values = self.count(index, "value")
        words = {cell for cell in cells if kind_of(cell) == "text"}
        if values:
            return values >= text or len(words) == 1
        return not text and self.count(index, "missing") > 0 and not set(cells) <= {"-", ""}

    def looks_like_header(self, index: int) -> bool:
        """Returns whether the row has text in most of the columns that hold values."""
        return 2 * self.count(index, "text") > len(self.columns)


def find_layout(rows: list[Row], header_line: int | None) -> Layout:
    rows = [row for row in rows if row.cells]
    if not rows:
        raise TableError("it is empty.")
    if header_line is None and rows[0].cells[0] == "TOA5" and len(rows) > 4:
        return Layout(rows[1], rows[2], rows[3].line + 1, len(rows[1].cells))
    names = None
    if header_line:
        names = next((row for row in rows if row.line == header_line), None)
        if names is None:
            raise TableError(f"--header-line is {header_line}, but no header is on that line.")
        rows = [row for row in rows if row.line > header_line]
    sample = _Sample(rows)
    start = sample.first_data_row()
    if header_line is None:
        names = _find_header(sample, start)
    below = [row for row in rows[:start] if names and row.line > names.line]
    units = next(filter(_holds_units, below), None)
    return Layout(
        names, units, rows[start].line, max(sample.width, len(names.cells) if names else 0)
    )


def _find_header(sample: _Sample, start: int) -> Row | None:
    rows = sample.rows
    found = [
        rows[i] for i in range(start) if sample.looks_like_header(i) and len(rows[i].cells) > 1
    ]
    if sample.width == 1:
        found = (
            rows[:start][-1:]
            if start < 2 or not _holds_units(rows[start - 1])
            else [rows[start - 2]]
        )
    if not found and start and sample.count(start - 1, "text") > 1:
        found = [rows[start - 1]]  # Names, although too few for the cells.
    if not found:
        _check_headerless(sample, start)
        return None
    wide = [row for row in found if len(row.cells) >= sample.width]
    if not wide:
        raise TableError(
            f"the header on line {found[-1].line} has {len(found[-1].cells)} names, but the rows "
            f"have {sample.width} cells. Decimal commas in a comma-separated file must be quoted. "
            "If that line is a title, give --header-line 0; else check --delimiter."
        )
    first, last = wide[0], wide[-1]
    # Each test narrows the choice, unless it would leave nothing.
    for fits in (
        lambda row: row is first or not _holds_units(row),
        lambda row: not _is_prose(row),
        lambda row: len(set(row.cells) - {""}) == len(row.cells) - row.cells.count(""),
        lambda row: len(row.cells) == len(last.cells),
    ):
        wide = [row for row in wide if fits(row)] or wide
    if len(wide) > 1 and wide[-1].line > wide[-2].line + 1:  # A blank line sets a title apart.
        return wide[-1]
    if len(wide) > 1 and not any(_holds_units(r) for r in rows[:start] if r.line > wide[0].line):
        raise TableError(
            f"line {wide[-2].line} or line {wide[-1].line} could be the header. "
            "Say which with --header-line."
        )
    return wide[0]


def _check_headerless(sample: _Sample, start: int) -> None:
    """Refuses a file whose first row could be either data or a header, such as 0, 1, 2."""
    row = sample.rows[start]
    counting = len(row.cells) > 2 and row.cells[1:] in (
        [str(i) for i in range(first, first + len(row.cells) - 1)] for first in (0, 1)
    )
    if counting or sample.count(start, "text"):
        raise TableError(
            f"line {row.line} could be a header or data. Give --header-line {row.line} if it is "
            "the header, or --header-line 0 if there is none."
        )


def _holds_units(row: Row) -> bool:
    cells = [cell for cell in row.cells if cell]
    bracketed = all(cell[0] in "[(" for cell in cells)
    return bracketed or 3 * sum(map(is_unit, cells)) >= len(cells)


def _is_prose(row: Row) -> bool:
    return any(kind_of(c) == "value" or ": " in c or c.endswith((":", ".")) for c in row.cells)
