"""Text files: works out the encoding and the delimiter, and splits the lines into cells."""

import codecs
import csv
import io
import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import IO

import polars as pl

from sensorserve.tables.cells import CLOCK, DATE, MISSING, kind_of
from sensorserve.tables.grid import LINE, Grid, make_grid
from sensorserve.tables.layout import SAMPLE_ROWS, Layout, Row, find_layout, make_row
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import TableError

MAX_LINE = 1 << 20
_CHUNK = 1 << 23
# Between runs of white space, these stay whole: quoted text, "Bad Input" and "Temp (°C)".
_TOKEN = rf'"[^"]*"|{MISSING}(?:\s|$)|[^\s\d]\S* [(\[][^)\]]*[)\]]|\S+'
_TOKEN_OR_TIMESTAMP = rf"{DATE} +{CLOCK}(?:\s|$)|{_TOKEN}"


def read_delimited(file: IO[bytes], options: ReadOptions) -> Grid:
    encoding = options.encoding or _unicode_encoding(file.read(4))
    try:
        try:
            return _read(file, encoding, options, [])
        except UnicodeDecodeError:
            if options.encoding or encoding != "utf-8":
                raise
            return _read(file, "cp1252", options, ["It is not UTF-8; read as Windows-1252."])
    except UnicodeError as error:
        raise TableError(f"it is not text in a known encoding; give --encoding. {error}") from error
    except csv.Error as error:
        raise TableError(f"a quote is not closed, or a cell is too long: {error}") from error


def _unicode_encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    return {b"\0\0": "utf-16-le"}.get(start[1::2]) or {b"\0\0": "utf-16-be"}.get(
        start[::2], "utf-8"
    )


def _read(file: IO[bytes], encoding: str, options: ReadOptions, notes: list[str]) -> Grid:
    file.seek(0)
    text = io.TextIOWrapper(file, encoding)  # It turns every line ending into \n.
    try:
        lines = list(islice(iter(lambda: _read_line(text), ""), SAMPLE_ROWS))
        if binary := [n for n, line in enumerate(lines, 1) if "\0" in line.rstrip("\0")]:
            raise TableError(
                f"line {binary[0]} has a NUL byte, so it is damaged, or not a text, Excel or "
                "Parquet file. Unpack it if it is packed."
            )
        delimiter = options.delimiter
        if lines and (hint := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):  # Excel's own hint.
            delimiter, lines[0] = delimiter or hint[1], "\n"
        delimiter = delimiter or _find_delimiter(lines)
        token = _find_cell_pattern(lines) if delimiter == " " else None
        layout = find_layout(_split_rows(lines, delimiter, token), options.header_line)
        if token and layout.names and layout.units and len(layout.units.cells) != layout.width:
            layout = replace(layout, units=None)  # There is no telling which column has none.
        frames, line = [], layout.start
        for chunk in _chunks(text, "".join(lines[layout.start - 1 :])):
            cells = (
                _split_on_whitespace(chunk, token, layout, line)
                if token
                else _split_on_delimiter(chunk, delimiter, layout, line)
            )
            frames.append(cells)
            line += chunk.count("\n")
    finally:
        text.detach()
    return make_grid(layout, pl.concat(frames), notes, None if delimiter == ";" else ".")


def _read_line(text: IO[str]) -> str:
    line = text.readline(MAX_LINE)
    if len(line) == MAX_LINE:
        raise TableError(f"it has a line over the limit of {MAX_LINE:,} characters.")
    return line.lstrip("\ufeff")


def _chunks(text: IO[str], start: str) -> Iterator[str]:
    """Yields chunks of whole lines, so the file is never all in memory as both text and cells."""
    while chunk := start + text.read(_CHUNK) + _read_line(text):
        if chunk.count('"') % 2:  # It may end inside a quoted cell.
            for line in islice(iter(lambda: _read_line(text), ""), 1000):
                chunk += line
                if line.count('"') % 2:
                    break
        yield chunk.rstrip("\0\x1a").replace("\ufeff", "")
        start = ""


def _split_rows(lines: list[str], delimiter: str, token: str | None = None) -> list[Row]:
    if delimiter == " ":
        pattern = re.compile(token or _TOKEN, re.IGNORECASE)
        split = ([m[0].strip('"') for m in pattern.finditer(x.removeprefix("# "))] for x in lines)
        return [make_row(number, cells) for number, cells in enumerate(split, 1)]
    return [make_row(*each) for each in _records(lines, delimiter, 1)]


def _records(
    lines: list[str], delimiter: str, first: int, *, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = first
    for cells in reader:
        if strict and any(cell.count("\n") > 1 and cell.count(delimiter) > 2 for cell in cells):
            raise TableError(f"line {line} opens a quote that swallows the lines after it.")
        yield line, cells
        line = first + reader.line_num


def _find_delimiter(lines: list[str]) -> str:
    lines = [line for line in lines if line.strip()]
    lines = lines[len(lines) // 2 :][:50]
    shares = {}
    for delimiter in ";\t|, ":
        rows = [row.cells for row in _split_rows(lines, delimiter) if row.cells]
        split = sum(delimiter in line for line in lines) > len(lines) / 2 or delimiter == " "
        values = sum(kind_of(cell) == "value" for row in rows for cell in row)
        if split and values:
            if delimiter not in ", ":  # These two also occur inside numbers and dates.
                return delimiter
            shares[delimiter] = values / sum(bool(cell) for row in rows for cell in row)
    if shares.get(",") and not any(re.search(r",\d+\s+[+-]?\d+,", line) for line in lines):
        return ","
    return " " if shares.get(" ") else ","


def _find_cell_pattern(lines: list[str]) -> str:
    """Returns the regular expression that matches one cell of a space-separated file.

    A date and its time are one cell, unless the header has a name for each.
    """
    rows = [row.cells for row in _split_rows(lines, " ") if row.cells]
    width = statistics.mode(map(len, rows[len(rows) // 2 :] or [[]]))
    headers = [row for row in rows if "value" not in map(kind_of, row)]
    return _TOKEN if any(len(row) == width for row in headers) else _TOKEN_OR_TIMESTAMP


def _split_on_whitespace(chunk: str, token: str, layout: Layout, first: int) -> pl.DataFrame:
    lines = pl.DataFrame({"text": chunk.split("\n")}).with_row_index(LINE, first)
    words = lines.select(LINE, pl.col("text").str.extract_all(f"(?i){token}"))
    count = pl.col("text").list.len()
    is_data = (count > 0) & pl.col("text").list.first().str.contains(
        rf'(?i)^"?(?:[\d+\-.]|{MISSING}\s*$)'
    )
    for line, cells in words.filter(is_data, count != layout.width).head(1).iter_rows():
        raise TableError(
            f"line {line} has {len(cells)} cells, not {layout.width}. Between spaces an empty "
            "cell cannot be placed: write NaN in it, or check --delimiter and --header-line."
        )
    cell = pl.col("text").list.get
    return words.filter(is_data | (count == layout.width)).select(
        LINE,
        *(_strip_or_null(cell(i).str.strip_chars('"')).alias(str(i)) for i in range(layout.width)),
    )


def _split_on_delimiter(chunk: str, delimiter: str, layout: Layout, first: int) -> pl.DataFrame:
    """Splits a chunk into a frame of text cells, with each row's line number.

    Polars splits a regular chunk. Python's more lenient reader takes one with any irregular line.
    """
    schema = {str(i): pl.String for i in range(layout.width + 1)}  # One more, for a last delimiter.
    header = delimiter.join(schema) + "\n"
    try:
        cells = pl.read_csv((header + chunk).encode(), separator=delimiter, schema=schema)
        regular = len(cells) == chunk.count("\n") + (not chunk.endswith("\n"))
        regular = regular and f'{delimiter} "' not in chunk
    except pl.exceptions.PolarsError:
        regular = False
    if regular:
        cells = cells.select(_strip_or_null(pl.all())).with_row_index(LINE, first)
        if cells[str(layout.width)].is_null().all():
            return cells.drop(str(layout.width))
    lines, rows = [], []
    for line, record in _records(io.StringIO(chunk).readlines(), delimiter, first, strict=True):
        row = make_row(line, record).cells
        if len(row) > layout.width and not row[0].startswith("#"):
            raise TableError(
                f"line {line} has {len(row)} cells, but the table has {layout.width} columns. "
                "Quote any cell that holds the delimiter, or check --delimiter and --header-line."
            )
        lines.append(line)
        rows.append((row + [""] * layout.width)[: layout.width])
    schema.popitem()
    cells = pl.DataFrame(rows, schema, orient="row").select(_strip_or_null(pl.all()))
    return cells.insert_column(0, pl.Series(LINE, lines, pl.UInt32))


def _strip_or_null(cells: pl.Expr) -> pl.Expr:
    stripped = cells.str.strip_chars()
    return pl.when(stripped != "").then(stripped)
