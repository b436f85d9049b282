"""A prediction request's body -> an array of readings."""

import codecs
import contextlib

import msgspec
import numpy as np
from numpy.typing import NDArray

from sensorserve.api.errors import InvalidError, Place
from sensorserve.api.faults import explain, unknown_key

_Reading = float | None
_Row = list[_Reading] | dict[str, _Reading]


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    features: list[_Reading | _Row] | dict[str, _Reading]
    intervals: bool = False


_decode = msgspec.json.Decoder(_Request).decode


def parse_request(body: bytes, names: list[str], max_rows: int) -> tuple[NDArray[np.float64], bool]:
    """The readings, with NaN for a missing one, and whether intervals are wanted."""
    body = body.removeprefix(codecs.BOM_UTF8)
    if len(body) > max_rows:
        # Refuses a flood of tiny rows before building them. Names may hold brackets of their own.
        per_row = 1 + _brackets("".join(names).encode())
        if _brackets(body) > max_rows * per_row + 2:
            raise _too_many(max_rows, "has more rows, or more nesting,")
    try:
        request = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise explain(body) from None
    return _to_array(request.features, names, max_rows), request.intervals


def _to_array(
    features: list[_Reading | _Row] | dict[str, _Reading], names: list[str], max_rows: int
) -> NDArray[np.float64]:
    if not features:
        raise InvalidError(("features",), "too_short", "features is empty; send at least one row")
    if isinstance(features, dict) or not isinstance(features[0], list | dict):
        return np.array([_in_order(features, names, ("features",))], dtype=np.float64)
    if len(features) > max_rows:
        raise _too_many(max_rows, f"has {len(features):,} rows, more")
    with contextlib.suppress(TypeError, ValueError):  # Well-formed rows by position: no loop.
        readings = np.array(features, dtype=np.float64)
        if readings.shape == (len(features), len(names)):
            return readings
    rows = [_in_order(row, names, ("features", i)) for i, row in enumerate(features)]
    return np.array(rows, dtype=np.float64)


def _in_order(row: object, names: list[str], place: Place) -> list[_Reading]:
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
        message = f"A row needs {len(names)} readings ({', '.join(names)}), not {len(row)}"
        raise InvalidError(place, "row_length", message)
    for i, reading in enumerate(row):
        if isinstance(reading, list | dict):
            raise InvalidError((*place, i), "float_type", "A reading must be a number or null")
    return row


def _brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _too_many(max_rows: int, has: str) -> InvalidError:
    message = (
        f"The request {has} than the limit of {max_rows:,} rows allows. "
        "Send fewer at a time, or raise SENSORSERVE_MAX_ROWS."
    )
    return InvalidError(("features",), "too_long", message)
