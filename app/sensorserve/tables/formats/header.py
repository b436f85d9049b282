"""Finds the header, the unit row and the first row of data among a file's first rows."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace

import polars as pl

from sensorserve.common.units import is_unit, split_header
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import Kind, kind_of
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import MAX_COLUMNS
from sensorserve.tables.time.names import is_named_time
from sensorserve.tables.time.timestamps import are_timestamps

SAMPLE_ROWS = 400  # So at most half as many lines may precede the data.
_INFLUX_ANNOTATIONS = ("#group", "#datatype", "#default")
_COLUMN_FORMAT = re.compile(r"\d+[sdn]")  # A row of these follows the names in an RDB file.
_SENTENCE = re.compile(r"[A-Z][a-z]+(?: [a-z]{2,})+")
_STOP_WORD = re.compile(r"\(?(?:the|and|is|are|of|to|by|for|from|with)")


@dataclass(frozen=True)
class Row:
    """One of a file's first rows, split into cells."""

    line: int
    cells: list[str]  # Stripped, and without the empty ones at the end.
    kinds: list[Kind]


@dataclass(frozen=True)
class Layout:
    """Where a table's names, units and data are in its file."""

    names: Row | None
    units: Row | None
    start: int  # The line of the first row of data.
    width: int
    joined_names: list[str] | None = None  # If it takes several rows to tell the columns apart.


def make_rows(lines: Iterable[tuple[int, list[str]]], options: ReadOptions) -> list[Row]:
    """Returns a Row for each line that is not blank."""
    kept = {}
    for line, unstripped in lines:
        cells = [cell.strip() for cell in unstripped]
        while cells and not cells[-1]:
            cells.pop()
        if check_width(line, len(cells)):
            kept[line] = cells
    distinct = pl.Series(list({cell for cells in kept.values() for cell in cells}), dtype=pl.String)
    timed = zip(distinct, are_timestamps(distinct, options.time_format), strict=True)
    kinds = {cell: kind_of(cell, is_timestamp=is_time) for cell, is_time in timed}
    rows = [Row(line, cells, [kinds[cell] for cell in cells]) for line, cells in kept.items()]
    return _with_labels_as_values(rows, options) if options.categories and rows else rows


def _with_labels_as_values(rows: list[Row], options: ReadOptions) -> list[Row]:
    """Counts a model's categories as data, or a row of labels would pass for a header."""
    labels = {label for labels in options.categories.values() for label in labels}

    def fit_as_header(row: Row) -> tuple[int, int]:
        named = 0 if "value" in row.kinds else len(options.categories_among(row.cells))
        return named, len(row.cells)

    header = max(rows, key=fit_as_header)
    columns = options.categories_among(header.cells) if fit_as_header(header)[0] else {}

    def marked(row: Row) -> Row:
        if columns and (row.line < header.line or row.cells == header.cells):
            return row
        is_data = "value" in row.kinds or not labels.isdisjoint(row.cells) or not _holds_units(row)
        are_values = (
            bool(cell) and i in columns and is_data if columns else cell in labels
            for i, cell in enumerate(row.cells)
        )
        pairs = zip(are_values, row.kinds, strict=True)
        return replace(row, kinds=["value" if is_value else kind for is_value, kind in pairs])

    return [*map(marked, rows)]


def check_width(line: int, width: int) -> int:
    """Returns a line's count of cells, or refuses it if it is over the limit."""
    if width > MAX_COLUMNS:
        raise TableError(f"line {line} has {width:,} columns; the limit is {MAX_COLUMNS:,}.")
    return width


class _Sample:
    """A file's first non-blank rows. Only columns that hold values further down are counted."""

    def __init__(self, rows: list[Row], spaced: bool) -> None:
        self.rows, self.spaced = rows, spaced
        kinds = [row.kinds for row in rows]
        valued = [row for row in kinds if "value" in row]
        if not valued:
            raise TableError(
                f"no row of data is in its first {SAMPLE_ROWS} lines.",
                hint="If its columns are not separated by commas, semicolons, tabs, bars or "
                "spaces, give --delimiter. If its data starts later, give --skip-lines.",
            )
        body = valued[len(valued) // 2 :]
        self.width = max(statistics.multimode(map(len, body)))
        columns = [[row[i] for row in body if i < len(row)] for i in range(self.width)]
        self.columns = [i for i, c in enumerate(columns) if 4 * c.count("value") > c.count("text")]
        self._has_labels = "text" in columns[0]
        self._kinds = [[row[i] for i in self.columns if i < len(row)] for row in kinds]
        self._median_value_count = statistics.median_low(
            sum(row[i] == "value" for i in self.columns if i < len(row)) for row in body
        )

    def count(self, index: int, kind: Kind) -> int:
        return self._kinds[index].count(kind)

    def first_data_row(self) -> int:
        """Finds the first row with the usual count of values, or sparser data just above it."""
        indices = range(len(self.rows))
        full = [i for i in indices if self.count(i, "value") >= self._median_value_count]
        full = [i for i in full if not self._is_preamble(i)] or full or [len(indices) - 1]
        start = next((i for i in full[:20] if not self.count(i, "text")), full[0])
        while start and self._could_be_data(start - 1):
            start -= 1
        return start

    def _is_preamble(self, index: int) -> bool:
        """Returns whether it is a line before the header, such as "Samples 40 40 40"."""
        later = range(index + 1, min(index + 20, len(self.rows) // 2 + 1))
        labelled = self.rows[index].kinds[0] == "text" and not self._has_labels
        headers = [self.rows[i] for i in later if self.looks_like_header(i)] if labelled else []
        return bool(headers) or self._is_in_earlier_table(index, later)

    def _is_in_earlier_table(self, index: int, later: range) -> bool:
        """Returns whether the row has another width than the data, whose own header comes later."""
        if len(self.rows[index].cells) == self.width:
            return False
        return any(
            row.kinds == ["text"] * self.width
            and all(row.cells != earlier.cells for earlier in self.rows[:index])
            for row in (self.rows[i] for i in later if len(set(self.rows[i].cells)) > 1)
        )

    def is_title(self, index: int) -> bool:
        """Returns whether a line of a space-separated file is a sentence, not a header."""
        row = self.rows[index]
        wordy = _is_prose(row) or any(map(_STOP_WORD.fullmatch, row.cells))
        wordy = wordy or any("," in cell for cell in row.cells)
        misfit = len(row.cells) != self.width or row.cells[-1] == "."
        lists_columns = self.width > 2 and any(c.count(",") >= self.width - 1 for c in row.cells)
        return self.spaced and (misfit or lists_columns) and "text" in row.kinds and wordy

    def _could_be_data(self, index: int) -> bool:
        row, text = self.rows[index], self.count(index, "text")
        cells = row.cells
        if self.is_title(index):
            return False
        if len(cells) == 1 < self.width:  # A title, unless it follows the header.
            return not text and any(self.looks_like_header(i) for i in range(index))
        if text and set(cells) & {"TS", "RN", "Smp"}:  # A Campbell logger's header lines.
            return False
        values = self.count(index, "value")
        words = {cell for cell, kind in zip(cells, row.kinds, strict=True) if kind == "text"}
        if values:
            return values >= text or len(words) == 1
        return not text and self.count(index, "missing") > 0 and not set(cells) <= {"-", ""}

    def looks_like_header(self, index: int) -> bool:
        """Returns whether the row has text in most of the columns that hold values."""
        return 2 * self.count(index, "text") > len(self.columns)


def find_layout(rows: list[Row], header_line: int | None, *, spaced: bool = False) -> Layout:
    """Finds the header and the data. `spaced` rows were split at white space, so none has a gap."""
    rows = [row for row in rows if row.cells[0] not in _INFLUX_ANNOTATIONS]
    rows = [row for row in rows if not all(map(_COLUMN_FORMAT.fullmatch, row.cells))] or rows
    if not rows:
        raise TableError("it is empty.")
    if header_line is None and rows[0].cells[0] == "TOA5" and len(rows) > 4:
        return Layout(rows[1], rows[2], rows[3].line + 1, len(rows[1].cells))
    names = None
    if header_line:
        names = next((row for row in rows if row.line == header_line), None)
        if names is None:
            raise TableError(f"no header is on line {header_line}.", hint="Check --header-line.")
        rows = [row for row in rows if row.line > header_line]
    sample = _Sample(rows, spaced)
    start = sample.first_data_row()
    if header_line is None:
        names = _find_header(sample, start)
    below = [row for row in rows[:start] if names and row.line > names.line]
    units = next(filter(_holds_units, below), None)
    width = max(sample.width, len(names.cells) if names else 0)
    if spaced and units and len(units.cells) != width:
        units = None  # It is not known which column lacks a unit.
    others = [row for row in below if row is not units]
    joined = _join_names(names, others, units) if names and header_line is None else None
    return Layout(names, units, rows[start].line, width, joined)


def _join_names(names: Row, below: list[Row], units: Row | None) -> list[str] | None:
    """Returns the columns' names if the header only names devices, and a row below it the rest.

    A device's name comes first, unless the whole file is about one device.
    """
    width = len(names.cells)
    padded = [((row.cells + [""] * width)[:width], "value" in row.kinds) for row in below]
    named = [i for i, cell in enumerate(names.cells) if cell]

    def distinct(*rows: list[str]) -> int:
        return len({tuple(row[i] for row in rows) for i in named})

    full = [(cells, has_values) for cells, has_values in padded if all(cells[i] for i in named[1:])]
    words = (cells for cells, has_values in full if not has_values)
    best = max(words, key=lambda cells: distinct(names.cells, cells), default=None)
    if best is None or distinct(names.cells, best) == distinct(names.cells):
        return None
    # Devices of one type differ only in a row of serial numbers.
    device = max([names.cells, *(cells for cells, _ in full)], key=lambda row: distinct(row, best))
    joined = best
    if distinct(device, best) > distinct(best):
        joined = [" ".join(dict.fromkeys(pair)).strip() for pair in zip(device, best, strict=True)]
    corner = units.cells[0] if units and is_named_time(units.cells[0]) else ""
    return [joined[0] or names.cells[0] or corner, *joined[1:]]


def _find_header(sample: _Sample, start: int) -> Row | None:
    rows = sample.rows
    above = [i for i in range(start) if not sample.is_title(i)]
    candidates = [rows[i] for i in above if sample.looks_like_header(i) and len(rows[i].cells) > 1]
    if sample.width == 1:
        has_units = start > 1 and _holds_units(rows[start - 1])
        candidates = [rows[start - 2]] if has_units else rows[:start][-1:]
    if not candidates and start - 1 in above and sample.count(start - 1, "text") > 1:
        candidates = [rows[start - 1]]  # Names, although too few for the cells.
    if not candidates:
        _check_headerless(sample, start)
        return None
    wide = [row for row in candidates if len(row.cells) + _has_name_per_pair(row) >= sample.width]
    if not wide:
        line, count = candidates[-1].line, len(candidates[-1].cells)
        commas = (
            "" if sample.spaced else " Decimal commas in a comma-separated file must be quoted."
        )
        raise TableError(
            f"the header on line {line} has {count} names, but the rows have {sample.width} cells."
            + commas,
            hint=f"If that line is a title, give --skip-lines {line}; else check --delimiter.",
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
    if is_named_time(wide[0].cells[0]) and not any(row.cells[0] for row in wide[1:]):
        return wide[0]  # The others only describe its columns.
    has_units = any(_holds_units(row) for row in rows[:start] if row.line > wide[0].line)
    if len(wide) > 1 and (sample.spaced or not has_units):  # A title may have as many words.
        message = f"line {wide[-2].line} or line {wide[-1].line} could be the header."
        raise TableError(message, hint="Say which with --header-line.")
    is_apart = wide[0] is rows[start - 1] and wide[0].line + 1 < rows[start].line
    if sample.spaced and is_apart and _SENTENCE.fullmatch(" ".join(wide[0].cells)):
        hint = f"Give --header-line {wide[0].line} if it is the header, or 0 if there is none."
        raise TableError(f"line {wide[0].line} could be a header or a title.", hint=hint)
    return wide[0]


def _check_headerless(sample: _Sample, start: int) -> None:
    """Refuses a file whose first row could be either data or a header, such as 0, 1, 2."""
    row = sample.rows[start]
    if len(row.cells) > 3 and start + 1 < len(sample.rows):
        first, second = (are_timestamps(pl.Series(r.cells)) for r in sample.rows[start : start + 2])
        if first[1:].all() and not second.any():
            raise TableError(
                f"its times run across line {row.line}. Transpose it, to give each time a row."
            )
    counting = len(row.cells) > 2 and row.cells[1:] in (
        [str(i) for i in range(first, first + len(row.cells) - 1)] for first in (0, 1)
    )
    if counting or sample.count(start, "text"):
        hint = f"Give --header-line {row.line} if it is the header, or 0 if there is none."
        raise TableError(f"line {row.line} could be a header or data.", hint=hint)


def _has_name_per_pair(row: Row) -> bool:
    """Returns whether each name stands over a time and its value, as in "Flow,,NOX,".

    An empty column may lie between the pairs.
    """
    named = [i for i, cell in enumerate(row.cells) if cell]
    return len(named) > 1 and any(named == [*range(0, len(row.cells), step)] for step in (2, 3))


def _holds_units(row: Row) -> bool:
    cells = [cell for cell in row.cells if cell]
    bracketed = all(cell[0] in "[(" for cell in cells)
    units = sum(is_unit(cell) and not split_header(cell)[1] for cell in cells)
    return bracketed or 3 * units >= len(cells)


def _is_prose(row: Row) -> bool:
    return "value" in row.kinds or any(": " in c or c.endswith((":", ".")) for c in row.cells)
