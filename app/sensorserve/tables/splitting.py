"""Splits lines of text into cells, at a delimiter or at white space."""

import re

import polars as pl

from sensorserve.tables.cells import MISSING
from sensorserve.tables.errors import TableError
from sensorserve.tables.grid import CELLS, LINE
from sensorserve.tables.layout import check_width
from sensorserve.tables.timestamps import SPACED_TIMESTAMP

# Between runs of white space, these stay whole: quoted text, "Bad Input" and "Temp (°C)".
WORD = rf'"[^"]*"|{MISSING}(?:\s|$)|[^\s\d]\S* [(\[][^)\]]*[)\]]|\S+'
WORD_OR_TIMESTAMP = rf"{SPACED_TIMESTAMP}(?:\s|$)|{WORD}"
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'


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
