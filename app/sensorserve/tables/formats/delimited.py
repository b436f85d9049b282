"""Reads a text file: finds its encoding, its delimiter and its layout, and splits it in chunks.

Splits lines of text into cells, at a delimiter or at white space.
"""

import io
import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import IO

import chardet
import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING
from sensorserve.tables.formats.detect import require_memory
from sensorserve.tables.formats.grid import CELLS, LINE, Grid, make_grid
from sensorserve.tables.formats.header import SAMPLE_ROWS, Row, check_width, find_layout, make_rows
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import CELL_BYTES
from sensorserve.tables.time.timestamps import SPACED_TIMESTAMP

MAX_LINE = 1 << 20
_CHUNK_CELLS = 1 << 20
# Given every encoding, chardet takes a few accents among numbers for another alphabet.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()  # noqa: SIM905
_PADDING = "\0\x1a"  # What a logger may leave at the end of its file.

# Between runs of white space, these stay whole: quoted text, "Bad Input" and "Temp (°C)".
WORD = rf'"[^"]*"|{MISSING}(?:\s|$)|[^\s\d]\S* [(\[][^)\]]*[)\]]|\S+'
WORD_OR_TIMESTAMP = rf"{SPACED_TIMESTAMP}(?:\s|$)|{WORD}"
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'


def read_delimited(file: IO[bytes], options: ReadOptions) -> Grid:
    encoding = options.encoding or _encoding(file.read())
    file.seek(0)
    text = io.TextIOWrapper(file, encoding)  # It turns every line ending into \n.
    try:
        grid = _read(text, options)
    except UnicodeError as error:
        raise TableError(f"it is not text in a known encoding; give --encoding. {error}") from error
    finally:
        text.detach()
    if encoding == "cp1252" and not options.encoding and (shown := _first_accented(grid)):
        grid.warnings.append(
            f"It is not UTF-8; read as Windows-1252, it has {shown[:40]!r}. "
            "If that is garbled, give --encoding."
        )
    return grid


def _encoding(content: bytes) -> str:
    padding = (len(content) - len(content.rstrip(b"\0"))) // 4 * 4  # UTF-32 ends in up to three.
    content = content[: len(content) - padding].removesuffix(b"\x1a")
    found = chardet.detect(
        content, include_encodings=_ENCODINGS, max_bytes=len(content) or 1, compat_names=False
    )
    if found["encoding"] is None:
        raise TableError(
            "it is not a text, Excel or Parquet file. If it is text after all, give --encoding."
        )
    return found["encoding"]


def _first_accented(grid: Grid) -> str | None:
    columns = grid.cells.drop(LINE)
    cells = (each.filter(each.str.len_bytes() > each.str.len_chars()).head(1) for each in columns)
    return next((t for t in chain(grid.headers, grid.units, *cells) if not t.isascii()), None)


def _read(text: IO[str], options: ReadOptions) -> Grid:
    skipped = sum(1 for _ in islice(text, options.skip_lines))
    lines = _take(text, SAMPLE_ROWS)
    if binary := [n for n, line in enumerate(lines, skipped + 1) if "\0" in line.rstrip("\0")]:
        raise TableError(
            f"line {binary[0]} has a NUL byte, so it is damaged, or not a text, Excel or "
            "Parquet file."
        )
    lines = [line.replace("\ufeff", "").rstrip(_PADDING) for line in lines]
    delimiter = options.delimiter
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):  # Excel's own hint.
        delimiter, lines[0] = delimiter or hint[1], "\n"
    delimiter = delimiter or _find_delimiter(lines, options)
    word = _find_cell_pattern(lines, options) if delimiter == " " else None
    rows = [replace(r, line=r.line + skipped) for r in _rows(lines, delimiter, options, word)]
    layout = find_layout(rows, options.header_line, spaced=bool(word))
    frames, line, held = list[pl.DataFrame](), layout.start, 0
    rest = chain(lines[layout.start - skipped - 1 :], text)
    for chunk in _chunks(rest, max(1, _CHUNK_CELLS // layout.width)):
        if chunk.strip() or not frames:
            cells = (
                split_on_whitespace(chunk, word, line, layout.width)
                if word
                else split_on_delimiter(chunk, delimiter, line, layout.width)
            )
            frames.append(cells.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null())))
            require_memory(held := held + len(frames[-1]) * layout.width * CELL_BYTES)
        line += chunk.count("\n")
    return make_grid(layout, pl.concat(frames), options, None if delimiter == ";" else ".")


def _take(lines: Iterator[str], count: int) -> list[str]:
    taken = list(islice(lines, count))
    if taken and max(map(len, taken)) >= MAX_LINE:
        raise TableError(f"it has a line over the limit of {MAX_LINE:,} characters.")
    return taken


def _chunks(lines: Iterator[str], count: int) -> Iterator[str]:
    """Yields whole lines, so that the file is never all in memory as both text and cells."""
    while chunk := "".join(_take(lines, count)):
        if chunk.count('"') % 2:  # It may end inside a quoted cell.
            for line in islice(lines, 1000):
                chunk += line
                if line.count('"') % 2:
                    break
        yield chunk.rstrip(_PADDING).replace("\ufeff", "")


def _rows(lines: list[str], delimiter: str, options: ReadOptions, word: str | None) -> list[Row]:
    if delimiter != " ":
        return make_rows(split_sample("".join(lines), delimiter), options.time_format)
    pattern = re.compile(word or WORD, re.IGNORECASE)
    split = ([m[0].strip('"') for m in pattern.finditer(x.removeprefix("# "))] for x in lines)
    return make_rows(enumerate(split, 1), options.time_format)


def _find_delimiter(lines: list[str], options: ReadOptions) -> str:
    lines = [line for line in lines if line.strip()]
    lines = lines[len(lines) // 2 :][:50]
    found = []
    for delimiter in ";\t|, ":
        split = sum(delimiter in line for line in lines) > len(lines) / 2 or delimiter == " "
        if split and any("value" in row.kinds for row in _rows(lines, delimiter, options, None)):
            if delimiter not in ", ":  # These two also occur inside numbers and dates.
                return delimiter
            found.append(delimiter)
    if "," in found and not any(re.search(r",\d+\s+[+-]?\d+,", line) for line in lines):
        return ","
    return " " if " " in found else ","


def _find_cell_pattern(lines: list[str], options: ReadOptions) -> str:
    """Returns the regular expression that matches one cell of a space-separated file.

    A date and its time are one cell, unless the header has a name for each.
    """
    rows = _rows(lines, " ", options, None)
    width = statistics.mode([len(row.cells) for row in rows[len(rows) // 2 :]] or [0])
    named = any(len(row.cells) == width and "value" not in row.kinds for row in rows)
    return WORD if named else WORD_OR_TIMESTAMP


def split_on_whitespace(text: str, word: str, first: int, width: int) -> pl.DataFrame:
    """Returns `width` columns of cells, with each row's line. `first` is that of the first row."""
    lines = pl.DataFrame({"text": text.split("\n")}).with_row_index(LINE, first)
    words = lines.select(LINE, pl.col("text").str.extract_all(f"(?i){word}"))
    count = pl.col("text").list.len()
    is_data = (count > 0) & pl.col("text").list.first().str.contains(
        rf'(?i)^"?(?:[\d+\-.]|{MISSING}\s*$)'
    )
    for line, cells in words.filter(is_data, count != width).head(1).iter_rows():
        raise TableError(
            f"line {line} has {len(cells)} cells, not {width}. Between spaces an empty "
            "cell cannot be placed: write NaN in it, or check --delimiter and --header-line."
        )
    cell = pl.col("text").list.get
    return words.filter(is_data | (count == width)).select(
        LINE, *(_strip_or_null(cell(i).str.strip_chars('"')).alias(str(i)) for i in range(width))
    )


def split_on_delimiter(text: str, delimiter: str, first: int, width: int) -> pl.DataFrame:
    """Returns `width` columns of cells, with each row's line, and its length if it has more."""
    cells = _split_regular(text, delimiter, width)
    if cells is not None:
        too_many = pl.lit(None, pl.UInt32).alias(CELLS)
        return cells.with_row_index(LINE, first).with_columns(too_many)
    cells = _split_irregular(text, delimiter, first, width)
    return cells.with_columns(pl.when(pl.col(CELLS) > width).then(pl.col(CELLS)))


def split_sample(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Returns each row's line and all of its cells. The delimiter may be a wrong guess."""
    cells = _split_irregular(text, delimiter, 1, None).drop(CELLS).fill_null("")
    return [(line, row) for line, *row in cells.iter_rows()]


def _read_csv(text: str, delimiter: str, width: int, *, truncate: bool) -> pl.DataFrame:
    schema = {str(i): pl.String for i in range(width)}
    content = (delimiter.join(f'"{name}"' for name in schema) + "\n" + text).encode()
    return pl.read_csv(content, separator=delimiter, schema=schema, truncate_ragged_lines=truncate)


def _split_regular(text: str, delimiter: str, width: int) -> pl.DataFrame | None:
    """Returns None unless each line is one row, with no stray quote and no cell too many."""
    try:
        cells = _read_csv(text, delimiter, width + 1, truncate=False)  # For a last delimiter.
    except pl.exceptions.PolarsError:
        return None
    if len(cells) != text.count("\n") + (not text.endswith("\n")) or f'{delimiter} "' in text:
        return None
    cells = cells.select(_strip_or_null(pl.all()))
    return None if cells[str(width)].count() else cells.drop(str(width))


def _split_irregular(text: str, delimiter: str, first: int, width: int | None) -> pl.DataFrame:
    """Without a `width`, it takes every cell, and lets a doubtful quote pass."""
    text = _tidy_quotes(text.removesuffix("\n"), delimiter, None if width is None else first)
    # With one letter for each quoted cell, and a CR for each break in it, a row is a line.
    outline = re.sub(
        _QUOTED, lambda cell: "x" * bool(cell[0].strip('" ')) + "\r" * cell[0].count("\n"), text
    )
    rows = pl.Series(outline.split("\n"))
    spans = rows.str.count_matches("\r", literal=True) + 1
    lines = (spans.cum_sum() - spans + first).cast(pl.UInt32).alias(LINE)
    filled = rows.str.strip_chars_end(f"{delimiter} \t\r\xa0")
    counts = (filled.str.count_matches(delimiter, literal=True) + 1).alias(CELLS)
    if width is None:
        longest = counts.arg_max() or 0
        width = check_width(lines[longest], counts[longest])
    cells = _read_csv(f"{text}\n", delimiter, width + 1, truncate=True).drop(str(width))
    return pl.DataFrame([lines, *cells.select(_strip_or_null(pl.all())), counts])


def _tidy_quotes(text: str, delimiter: str, first: int | None) -> str:
    """Removes the spaces around a quoted cell, and quotes a cell that has a stray quote.

    Given the `first` line's number, it refuses a quote that runs on into other rows.
    """

    def tidy(found: re.Match[str]) -> str:
        quoted, stray = found.groups()
        runs_on = quoted.count("\n") > 1 and quoted.count(delimiter) > 2 if quoted else False
        if first and (runs_on or (stray and stray[0] == '"' and stray.count('"') == 1)):
            line = first + text.count("\n", 0, found.start())
            raise TableError(f"line {line} opens a quote that swallows the lines after it.")
        return quoted or '"' + stray.replace('"', '""') + '"'

    mark = re.escape(delimiter)
    cell = rf'(?:^|(?<={mark})) *+(?:({_QUOTED}) *+(?={mark}|$)|([^{mark}\n"]*+"[^{mark}\n]*+))'
    return re.sub(cell, tidy, text, flags=re.MULTILINE) if '"' in text else text


def _strip_or_null(cells: pl.Expr) -> pl.Expr:
    stripped = cells.str.strip_chars()
    return pl.when(stripped != "").then(stripped)
