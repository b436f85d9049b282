"""Reads comma-separated files with a header line."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from sensorserve.errors import SensorserveError


class TableError(SensorserveError):
    """A file cannot be read as a table of numbers."""


def read_tables(paths: Sequence[Path], columns: Sequence[str] | None = None) -> pl.DataFrame:
    """The files' rows in order, matched by column name, as floats. An empty cell is null.

    Without `columns` it reads every column of the first file.
    """
    frames = []
    for path in paths:
        frames.append(_read(path, columns))
        columns = frames[0].columns
    return pl.concat(frames)


def _read(path: Path, columns: Sequence[str] | None) -> pl.DataFrame:
    try:
        with path.open("rb") as file:
            cells = pl.read_csv(file, has_header=False, infer_schema=False)
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror or error}") from error
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise TableError(f"{path} is not a UTF-8, comma-separated file: {cause}") from error
    header = [(name or "").strip() for name in cells.row(0)]
    numbers = []
    for name in columns or header:
        if not name or header.count(name) != 1:
            many = "more than one column" if name and name in header else "no column"
            fault = f"{many} named {name!r}" if name else "a column with no name"
            raise TableError(f"{path} has {fault}. Its first line reads as {header[:30]}.")
        numbers.append(_numbers(cells.to_series(header.index(name)).slice(1).alias(name), path))
    return pl.DataFrame(numbers)


def _numbers(text: pl.Series, path: Path) -> pl.Series:
    text = text.str.strip_chars().replace("", None)
    numbers = text.cast(pl.Float64, strict=False)
    wrong = (text.is_not_null() & numbers.is_null()) | numbers.is_infinite().fill_null(False)
    if wrong.any():
        row = wrong.arg_true()[0]
        raise TableError(
            f"{path}, line {row + 2}: {text[row][:40]!r} in column {text.name!r} is not a finite "
            "number. Empty the cell, or name the columns to use with --input."
        )
    return numbers.fill_nan(None)
