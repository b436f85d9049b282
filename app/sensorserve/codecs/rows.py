"""A prediction request's body -> an array of readings."""

import codecs
import contextlib
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from sensorserve.api.context import LARGE_BYTES
from sensorserve.api.errors import InvalidError, Place
from sensorserve.codecs.validation_errors import explain, unknown_key
from sensorserve.feedback.observation import MAX_NAME

_Reading = float | None
Row = list[_Reading] | dict[str, _Reading]
Asset = Annotated[str, msgspec.Meta(max_length=MAX_NAME)] | None
_Item = TypeVar("_Item")
_ROWS_AT_ONCE = 2048


class Question(msgspec.Struct, Generic[_Item], forbid_unknown_fields=True):
    features: list[_Item] | dict[str, _Reading]
    intervals: bool = False
    asset: Asset = None


_decode = msgspec.json.Decoder(Question[_Reading | Row]).decode
_split = msgspec.json.Decoder(Question[msgspec.Raw]).decode
_decode_rows = msgspec.json.Decoder(list[_Reading | Row]).decode


def parse_request(
    body: bytes, names: list[str], max_rows: int
) -> tuple[NDArray[np.float64], Question[Any]]:
    """The readings, with NaN for a missing one, and the request's other fields."""
    body = body.removeprefix(codecs.BOM_UTF8)
    if len(body) > LARGE_BYTES:
        _refuse_floods(body, names, max_rows)
    try:
        if len(body) > LARGE_BYTES and (parsed := _in_parts(body, names, max_rows)):
            return parsed
        question = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise explain(body) from None
    features, question.features = question.features, []
    if not features:
        raise InvalidError(("features",), "too_short", "features is empty; send at least one row")
    if isinstance(features, dict) or not isinstance(features[0], list | dict):
        return np.array([in_order(features, names, ("features",))], dtype=np.float64), question
    _check_count(len(features), max_rows)
    return _to_array(features, names, 0), question


def _in_parts(
    body: bytes, names: list[str], max_rows: int
) -> tuple[NDArray[np.float64], Question[Any]] | None:
    """A few rows at a time, so that the event loop's thread gets its turns."""
    question = _split(body)
    rows, question.features = question.features, []
    if not rows or isinstance(rows, dict) or bytes(rows[0])[:1] not in b"[{":
        return None
    _check_count(len(rows), max_rows)
    readings = np.empty((len(rows), len(names)))
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = _decode_rows(b"[%s]" % b",".join(rows[first : first + _ROWS_AT_ONCE]))
        readings[first : first + len(part)] = _to_array(part, names, first)
    return readings, question


def _to_array(rows: Sequence[Any], names: list[str], first: int) -> NDArray[np.float64]:
    if {*map(type, rows)} != {list} or {*map(len, rows)} != {len(names)}:
        rows = [in_order(row, names, ("features", i)) for i, row in enumerate(rows, first)]
    count = len(rows) * len(names)
    return np.fromiter(chain.from_iterable(rows), np.float64, count).reshape(len(rows), -1)


def in_order(row: object, names: list[str], place: Place) -> list[_Reading]:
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


def _refuse_floods(body: bytes, names: list[str], max_rows: int) -> None:
    """Before they are built. Names may hold brackets of their own, and other text a few."""
    per_row = 1 + count_brackets("".join(names).encode())
    if len(body) > max_rows * per_row and count_brackets(body) > max_rows * per_row + 256:
        raise too_many(max_rows, "has more rows, or more nesting,")


def count_brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _check_count(rows: int, max_rows: int) -> None:
    if rows > max_rows:
        raise too_many(max_rows, f"has {rows:,} rows, more")


def too_many(max_rows: int, has: str) -> InvalidError:
    message = (
        f"The request {has} than the limit of {max_rows:,} rows allows. "
        "Send fewer at a time, or raise SENSORSERVE_MAX_ROWS."
    )
    return InvalidError(("features",), "too_long", message)
