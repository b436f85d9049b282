"""Reads a text file: detects its encoding, delimiter and header, and splits it into cells."""

import io
import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import IO

import chardet
import numpy as np
import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING
from sensorserve.tables.formats.detect import require_memory
from sensorserve.tables.formats.header import SAMPLE_ROWS, Row, check_width, find_layout, make_rows
from sensorserve.tables.formats.raw_table import CELL_COUNT, LINE, RawTable, make_raw_table
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.time.timestamps import SPACED_TIMESTAMP

_MAX_LINE = 1 << 20
_CHUNK_CELLS = 1 << 20
_CELL_BYTES = 24  # The least that a cell takes in memory, as text and then as a number.
# Given every encoding, chardet takes a few accents among numbers for another alphabet.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()  # noqa: SIM905
_PADDING = "\0\x1a"  # What a logger may leave at the end of its file.
# Between runs of white space, these stay whole: quoted text, "Bad Input" and "Temp (°C)".
_WORD = rf'"[^"]*"|{MISSING}(?:\s|$)|[^\s\d]\S* [(\[][^)\]]*[)\]]|\S+'
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_DECLARED_DELIMITER = re.compile(r'"?sep=([\t -~])"?\n')  # As Excel writes it.
_NOT_TEXT = "it is damaged, in an unknown encoding, or not a text, Excel or Parquet file"
_ENCODING_HINT = "If it is text, give --encoding."


def read_delimited(file: IO[bytes], options: ReadOptions) -> RawTable:
    """Reads a text file whose cells are separated by a delimiter or by white space."""
    encoding = options.encoding or _detect_encoding(file.read())
    file.seek(0)
    text = io.TextIOWrapper(file, encoding)  # It turns every line ending into \n.
    try:
        raw = _read_text(text, options)
    except UnicodeError as error:
        raise TableError(f"{_NOT_TEXT}: {error}.", hint=_ENCODING_HINT) from error
    finally:
        text.detach()
    if encoding == "cp1252" and not options.encoding and (words := _accented_words(raw)):
        raw.notes.append(
            f"It is not UTF-8. As Windows-1252 it has {words}; if that is garbled, give --encoding."
        )
    return raw


def _detect_encoding(content: bytes) -> str:
    end = len(content.rstrip(_PADDING.encode())) or 1  # chardet would take NULs for UTF-16.
    guess = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=end, compat_names=False)
    if guess["encoding"] is None:
        raise TableError(f"{_NOT_TEXT}.", hint=_ENCODING_HINT)
    return guess["encoding"]


def _accented_words(raw: RawTable) -> str:
    """Lists the first few names, units and cells whose text depends on the encoding."""
    columns = pl.Series([*raw.headers, *raw.units]), *raw.cells.drop(LINE)
    words = pl.concat(text.filter(text.str.len_bytes() > text.str.len_chars()) for text in columns)
    return ", ".join(repr(word[:40]) for word in words.unique(maintain_order=True).head(5))


def _read_text(text: IO[str], options: ReadOptions) -> RawTable:
    skipped = sum(1 for _ in islice(text, options.skip_lines))
    lines = _take_lines(text, SAMPLE_ROWS)
    if binary := [n for n, line in enumerate(lines, skipped + 1) if "\0" in line.rstrip("\0")]:
        raise TableError(f"line {binary[0]} has a NUL byte, so {_NOT_TEXT}.", hint=_ENCODING_HINT)
    lines = [line.replace("\ufeff", "").rstrip(_PADDING) for line in lines]
    delimiter = options.delimiter
    if lines and (declared := _DECLARED_DELIMITER.fullmatch(lines[0])):
        delimiter, lines[0] = delimiter or declared[1], "\n"
    delimiter = delimiter or _detect_delimiter(lines, options)
    word = _detect_word_pattern(lines, options) if delimiter == " " else _WORD
    rows = [
        replace(r, line=r.line + skipped) for r in _sample_rows(lines, delimiter, options, word)
    ]
    layout = find_layout(rows, options.header_line, spaced=delimiter == " ")
    frames, line, memory = list[pl.DataFrame](), layout.start, 0
    rest = chain(lines[layout.start - skipped - 1 :], text)
    for chunk in _chunks(rest, max(1, _CHUNK_CELLS // layout.width)):
        if chunk.strip() or not frames:
            if delimiter == " ":
                cells = _split_on_whitespace(chunk, word, line, layout.width)
            else:
                cells = _split_on_delimiter(chunk, delimiter, line, layout.width)
            frames.append(cells.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null())))
            require_memory(memory := memory + len(frames[-1]) * layout.width * _CELL_BYTES)
        line += chunk.count("\n")
    return make_raw_table(layout, pl.concat(frames), options, None if delimiter == ";" else ".")


def _take_lines(lines: Iterator[str], count: int) -> list[str]:
    taken = list(islice(lines, count))
    if taken and max(map(len, taken)) >= _MAX_LINE:
        raise TableError(f"it has a line over the limit of {_MAX_LINE:,} characters.")
    return taken


def _chunks(lines: Iterator[str], count: int) -> Iterator[str]:
    """Yields whole lines, so that the file is never all in memory as both text and cells."""
    while chunk := "".join(_take_lines(lines, count)):
        if chunk.count('"') % 2:  # It may end inside a quoted cell.
            for line in islice(lines, 1000):
                chunk += line
                if line.count('"') % 2:
                    break
        yield chunk.rstrip(_PADDING).replace("\ufeff", "")


def _sample_rows(
    lines: list[str], delimiter: str, options: ReadOptions, word: str = _WORD
) -> list[Row]:
    """Splits the file's first lines into all of their cells. The delimiter may be a wrong guess."""
    if delimiter != " ":
        cells = _split_on_delimiter("".join(lines), delimiter, 1, None).drop(CELL_COUNT)
        rows = ((line, row) for line, *row in cells.fill_null("").iter_rows())
        return make_rows(rows, options)
    pattern = re.compile(word, re.IGNORECASE)
    split = ([m[0].strip('"') for m in pattern.finditer(x.removeprefix("# "))] for x in lines)
    return make_rows(enumerate(split, 1), options)


def _detect_delimiter(lines: list[str], options: ReadOptions) -> str:
    lines = [line for line in lines if line.strip()]
    lines, candidates = lines[len(lines) // 2 :][:50], []
    for delimiter in ";\t|, ":
        common = sum(delimiter in line for line in lines) > len(lines) / 2 or delimiter == " "
        if common and any("value" in row.kinds for row in _sample_rows(lines, delimiter, options)):
            if delimiter not in ", ":  # These two also occur inside numbers and dates.
                return delimiter
            candidates.append(delimiter)
    if "," in candidates and not any(re.search(r",\d+\s+[+-]?\d+,", line) for line in lines):
        return ","
    return " " if " " in candidates else ","


def _detect_word_pattern(lines: list[str], options: ReadOptions) -> str:
    """Returns the regular expression that matches one cell of a space-separated file.

    A date and its time are one cell, unless the header has a name for each.
    """
    rows = _sample_rows(lines, " ", options)
    width = statistics.mode([len(row.cells) for row in rows[len(rows) // 2 :]] or [0])
    named = any(len(row.cells) == width and "value" not in row.kinds for row in rows)
    return _WORD if named else rf"{SPACED_TIMESTAMP}(?:\s|$)|{_WORD}"


def _split_on_whitespace(text: str, word: str, first_line: int, width: int) -> pl.DataFrame:
    """Returns each row's line number and `width` cells."""
    lines = pl.DataFrame({"text": text.split("\n")}).with_row_index(LINE, first_line)
    words = lines.select(LINE, pl.col("text").str.extract_all(f"(?i){word}"))
    row = pl.col("text").list
    is_data = (row.len() > 0) & row.first().str.contains(rf'(?i)^"?(?:[\d+\-.]|{MISSING}\s*$)')
    for line, cells in words.filter(is_data, row.len() != width).head(1).iter_rows():
        raise TableError(
            f"line {line} has {len(cells)} cells, not {width}. A space-separated file needs NaN "
            "in each empty cell.",
            hint="If none is empty, give --skip-lines for a title, or check --delimiter.",
        )
    columns = (_strip_or_null(row.get(i).str.strip_chars('"')).alias(str(i)) for i in range(width))
    return words.filter(is_data | (row.len() == width)).select(LINE, *columns)


def _split_on_delimiter(
    text: str, delimiter: str, first_line: int, width: int | None
) -> pl.DataFrame:
    """Returns each row's line number, `width` cells, and its count of cells if it has more.

    With no `width`, it takes every cell, and accepts an unclosed quote.
    """
    text = outline = text.removesuffix("\n")
    if '"' in text:
        text = _repair_quotes(text, delimiter, first_line if width else None)
        outline = _mask_quoted(text, delimiter)
    rows = pl.Series([outline]).str.split("\n")[0]
    spans = rows.str.count_matches("\r", literal=True) + 1
    lines = (spans.cum_sum() - spans + first_line).cast(pl.UInt32).alias(LINE)
    filled = rows.str.strip_chars_end(f'{delimiter}" \t\r\xa0')
    counts = (filled.str.count_matches(delimiter, literal=True) + 1).alias(CELL_COUNT)
    if width is None:
        longest = counts.arg_max() or 0
        width = check_width(lines[longest], counts[longest])
    schema = {str(i): pl.String for i in range(width + 1)}  # One more, for a trailing delimiter.
    content = (delimiter.join(f'"{name}"' for name in schema) + f"\n{text}\n").encode()
    cells = pl.read_csv(content, separator=delimiter, schema=schema, truncate_ragged_lines=True)
    cells = cells.drop(str(width)).select(_strip_or_null(pl.all()))
    return pl.DataFrame([lines, *cells, counts.set(counts <= width, None)])


def _repair_quotes(text: str, delimiter: str, first_line: int | None) -> str:
    """Removes the spaces around a quoted cell, and quotes a cell that has a stray quote.

    Given the first line's number, it refuses a quote that runs on into other rows.
    """

    def repair(match: re.Match[str]) -> str:
        quoted, stray = match.groups()
        runs_on = quoted.count("\n") > 1 and quoted.count(delimiter) > 2 if quoted else False
        if first_line and (runs_on or (stray and stray[0] == '"' and stray.count('"') == 1)):
            line = first_line + text.count("\n", 0, match.start())
            raise TableError(f"line {line} opens a quote that runs on into the next lines.")
        return quoted or '"' + stray.replace('"', '""') + '"'

    mark = rf"\x{ord(delimiter):02x}"
    sound = rf'^(?:(?:(?:"[^"\n]*")+|[^"{mark}\n]*)(?:[{mark}\n]|$))*$'
    if pl.Series([text]).str.contains(sound)[0]:  # Repairing is slow.
        return text
    cell = rf'(?:^|(?<={mark})) *+(?:({_QUOTED}) *+(?={mark}|$)|([^{mark}\n"]*+"[^{mark}\n]*+))'
    return re.sub(cell, repair, text, flags=re.MULTILINE)


def _mask_quoted(text: str, delimiter: str) -> str:
    """Inside quotes, hides the delimiters and turns line breaks into CRs, so a row is one line."""
    data = np.frombuffer(text.encode(), np.uint8).copy()
    quoted = np.logical_xor.accumulate(data == ord('"'))
    data[quoted & (data == ord(delimiter))] = 0
    data[quoted & (data == ord("\n"))] = ord("\r")
    return data.tobytes().decode()


def _strip_or_null(cells: pl.Expr) -> pl.Expr:
    stripped = cells.str.strip_chars()
    return pl.when(stripped != "").then(stripped)
