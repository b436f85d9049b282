"""Turns JSON rows and windows into arrays of readings, in Python. It also words each error."""

import contextlib
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from sensorserve.codecs.validation_errors import not_a_number, unknown_key
from sensorserve.common.arrays import Float64Array
from sensorserve.errors import InvalidError, Place
from sensorserve.inference.request import check_row_count, too_many_rows
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import Column

_NUMBERS = {float, int, type(None)}
_ROWS_AT_ONCE = 2048
_SPARE = 256  # Brackets or commas that a body's other fields may hold.

Reading = float | str | bool | None
NamedRow = dict[str, Reading]
Items = list[Reading | list[Reading | list[Reading] | NamedRow] | NamedRow]
Rows = list[list[Reading] | NamedRow]

_decode_rows = msgspec.json.Decoder(Items).decode


def rows_or_windows(items: list[Any], columns: list[Column], max_rows: int) -> Float64Array | Fleet:
    """Converts `features`, whose first item says whether it is a list of rows or of windows."""
    first = _parsed(items[:1])[0]
    if not (first and isinstance(first, list) and isinstance(first[0], list | dict)):
        return rows_array(items, columns, ("features",), max_rows)
    windows, rows = [], 0
    for i, item in enumerate(items):
        (window,) = _parsed([item])
        if not window or not isinstance(window, list):
            message = "A window must be a list of one or more rows, like the first"
            raise InvalidError(("features", i), "window_type", message)
        if (rows := rows + len(window)) > max_rows:
            raise too_many_rows(max_rows, "has more rows in its windows")
        windows.append(_to_array(window, columns, ("features", i), 0))
    return Fleet.of_uneven_windows(np.concatenate(windows), [*map(len, windows)])


def _parsed(items: Sequence[Any]) -> Sequence[Any]:
    return _decode_rows(b"[%s]" % b",".join(items)) if isinstance(items[0], msgspec.Raw) else items


def rows_array(
    rows: Sequence[Any], columns: list[Column], place: Place, max_rows: int
) -> Float64Array:
    """Converts rows. Raw ones are parsed in chunks, so that the event loop can take the GIL."""
    check_row_count(len(rows), max_rows)
    if not isinstance(rows[0], msgspec.Raw):
        return _to_array(rows, columns, place, 0)
    readings = np.empty((len(rows), len(columns)))
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = _parsed(rows[first : first + _ROWS_AT_ONCE])
        readings[first : first + len(part)] = _to_array(part, columns, place, first)
    return readings


def _to_array(sent: Sequence[Any], columns: list[Column], place: Place, first: int) -> Float64Array:
    rows, names = sent, [column.name for column in columns]
    if {*map(type, rows)} != {list} or {*map(len, rows)} != {len(names)}:
        rows = [ordered_row(row, names, (*place, i)) for i, row in enumerate(rows, first)]
    values = [*chain.from_iterable(rows)]
    if not {*map(type, values)} <= _NUMBERS or any(column.labels for column in columns):
        checked = (
            as_readings(row, columns, (*place, i), by_name=isinstance(given, dict))
            for i, (row, given) in enumerate(zip(rows, sent, strict=True), first)
        )
        values = [*chain.from_iterable(checked)]
    return np.fromiter(values, np.float64, len(values)).reshape(len(rows), -1)


def one_row(row: object, columns: list[Column], field: str) -> Float64Array:
    """Converts a single row into [1, inputs]."""
    values = ordered_row(row, [column.name for column in columns], (field,))
    return np.array([as_readings(values, columns, (field,), by_name=isinstance(row, dict))])


def as_readings(
    values: Sequence[Any], columns: list[Column], place: Place, *, by_name: bool = False
) -> list[float]:
    """Returns an ordered row as an array has it, or raises InvalidError for a wrong type."""
    readings = []
    for i, (value, column) in enumerate(zip(values, columns, strict=True)):
        if column.labels and not isinstance(value, list | dict):
            readings.append(column.index_of(value))
        elif type(value) in _NUMBERS or (type(value) is bool and column.holds == (0, 1)):
            readings.append(math.nan if value is None else float(value))
        else:
            raise not_a_number((*place, column.name if by_name else i), value)
    return readings


def ordered_row(row: object, names: list[str], place: Place) -> list[Any]:
    """Returns one row's readings in the model's input order, or raises InvalidError."""
    if isinstance(row, dict):
        if len(row) == len(names):
            with contextlib.suppress(KeyError):
                return [row[name] for name in names]
        for key in row:
            if key not in names:
                raise unknown_key(place, key, names, "input")
        absent = next(name for name in names if name not in row)
        message = f"The input {absent!r} is absent; send null if its reading is missing"
        raise InvalidError((*place, absent), "missing", message)
    if not isinstance(row, list):
        raise InvalidError(place, "row_type", "A row must be a list or an object, like the first")
    if len(row) != len(names):
        raise _wrong_length(place, names, str(len(row)))
    return row


def check_size_before_parsing(body: bytes, columns: list[Column], max_rows: int) -> None:
    """Refuses JSON with far too many rows or values, by counting its brackets and commas.

    The counts allow for those in the inputs' names and labels, and for windows of one row. Rows
    that are only a little too long pass, so that the parser can name the first.
    """
    names, brackets = [column.name for column in columns], count_brackets(body)
    labels = [max(c.labels, key=_count_marks) for c in columns if c.labels]
    marks = _count_marks("".join(names + labels))
    if brackets > max_rows * (2 + marks) + _SPARE:
        raise too_many_rows(max_rows, "has more rows, or more nesting,")
    values, rows = body.count(b",") + 1, max(1, brackets - 2)
    if values > 2 * rows * (len(names) + marks) + _SPARE:
        raise _wrong_length(("features",), names, f"about {values // rows:,}")


def _count_marks(text: str) -> int:
    return sum(map(text.count, "[{,"))


def count_brackets(text: bytes) -> int:
    """Returns an upper bound on the number of lists and objects in JSON text."""
    return text.count(b"[") + text.count(b"{")


def _wrong_length(place: Place, names: list[str], count: str) -> InvalidError:
    message = f"A row needs {len(names)} readings ({', '.join(names)}), not {count}"
    return InvalidError(place, "row_length", message)
