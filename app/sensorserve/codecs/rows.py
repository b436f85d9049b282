"""Turns a request's `features` into an array in plain Python, with NaN for a missing reading."""

import contextlib
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sensorserve.codecs.validation_errors import unknown_key
from sensorserve.errors import InvalidError, Place
from sensorserve.serving.request import check_row_count, too_many_rows

Reading = float | None
NamedRow = dict[str, Reading]
_Items = list[Reading | list[Reading] | NamedRow]
Features = _Items | NamedRow
Rows = list[list[Reading] | NamedRow]

_ROWS_AT_ONCE = 2048
_SPARE = 256  # Brackets or commas that a body's other fields may hold.
_decode_rows = msgspec.json.Decoder(_Items).decode


def from_parsed(features: Features, names: list[str], max_rows: int) -> NDArray[np.float64]:
    if not features:
        raise InvalidError(("features",), "too_short", "features is empty; send at least one row")
    if isinstance(features, dict) or not isinstance(features[0], list | dict):
        return np.array([in_order(features, names, ("features",))], dtype=np.float64)
    check_row_count(len(features), max_rows)
    return _to_array(features, names, "features", 0)


def from_unparsed(
    rows: list[msgspec.Raw] | NamedRow, names: list[str], max_rows: int
) -> NDArray[np.float64] | None:
    """Parses a few rows at a time, so that the event loop's thread gets its turns.

    Returns None if it is not given a list of rows.
    """
    if not rows or isinstance(rows, dict) or bytes(rows[0])[:1] not in b"[{":
        return None
    check_row_count(len(rows), max_rows)
    return _in_parts(rows, names, "features")


def history(
    rows: Sequence[Any] | None, names: list[str], max_rows: int
) -> NDArray[np.float64] | None:
    """Returns the rows of `history`, which may be parsed or not, or None if it was left out."""
    if not rows:  # Even an empty one says that the rows of `features` are consecutive.
        return None if rows is None else np.empty((0, len(names)))
    check_row_count(len(rows), max_rows)
    if isinstance(rows[0], msgspec.Raw):
        return _in_parts(rows, names, "history")
    return _to_array(rows, names, "history", 0)


def _in_parts(rows: Sequence[msgspec.Raw], names: list[str], field: str) -> NDArray[np.float64]:
    readings = np.empty((len(rows), len(names)))
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = _decode_rows(b"[%s]" % b",".join(rows[first : first + _ROWS_AT_ONCE]))
        readings[first : first + len(part)] = _to_array(part, names, field, first)
    return readings


def _to_array(rows: Sequence[Any], names: list[str], field: str, first: int) -> NDArray[np.float64]:
    if {*map(type, rows)} != {list} or {*map(len, rows)} != {len(names)}:
        rows = [in_order(row, names, (field, i)) for i, row in enumerate(rows, first)]
    count = len(rows) * len(names)
    return np.fromiter(chain.from_iterable(rows), np.float64, count).reshape(len(rows), -1)


def in_order(row: object, names: list[str], place: Place) -> list[Reading]:
    """Returns one row's readings in the model's order, or raises what is wrong with it."""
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
    for i, reading in enumerate(row):
        if isinstance(reading, list | dict):
            raise InvalidError((*place, i), "float_type", "A reading must be a number or null")
    return row


def refuse_floods(body: bytes, names: list[str], max_rows: int) -> None:
    """Refuses oversized JSON before parsing it, by counting its brackets and commas.

    The counts allow for those in the inputs' names. Rows that are only a little too long pass, so
    that the parser can name the first.
    """
    text, brackets = "".join(names).encode(), count_brackets(body)
    if brackets > max_rows * (1 + count_brackets(text)) + _SPARE:
        raise too_many_rows(max_rows, "has more rows, or more nesting,")
    values, rows = body.count(b",") + 1, max(1, brackets - 2)
    if values > 2 * rows * (len(names) + text.count(b",")) + _SPARE:
        raise _wrong_length(("features",), names, f"about {values // rows:,}")


def count_brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _wrong_length(place: Place, names: list[str], found: str) -> InvalidError:
    message = f"A row needs {len(names)} readings ({', '.join(names)}), not {found}"
    return InvalidError(place, "row_length", message)
