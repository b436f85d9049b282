"""The JSON of POST /predict. A missing reading is null in JSON, and NaN in an array."""

import codecs
import contextlib
import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
from msgspec import Meta

from sensorserve.codecs.codec import JSON_TYPE, LARGE_BYTES, Encoded, Headers
from sensorserve.codecs.json_parts import array_list, dump, lazy_list
from sensorserve.codecs.validation_errors import diagnose, not_a_number, unknown_key
from sensorserve.common.arrays import Codes, Float32Array, Float64Array
from sensorserve.errors import InvalidError, Place
from sensorserve.feedback.observation import MAX_NAME
from sensorserve.inference.request import InferenceRequest, check_row_count, too_many_rows
from sensorserve.inference.result import FLAG_CODES, GOOD, QUALITIES, InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import Column, ModelCard

_EXPECTED = {  # What each optional field must be, for error messages.
    "asset": f"text of at most {MAX_NAME} characters, or a list of such",
    "history": "a list of rows",
    "baseline": "one row",
} | dict.fromkeys(("intervals", "check_sensors", "explain"), "true or false")
_FEATURES = (
    "One row, a list of rows, or a list of independent windows, each of which is a list of rows. A "
    "row is a list in the model's input order, or an object with every input's name. A category "
    "is its text, and null is a missing reading."
)
_HISTORY = (
    "The rows before the first of `features`, oldest first. They get no prediction. A model uses "
    "the last `window` - 1 of them, and the sensor checks use more."
)
_ASSET = "Whose lab values correct the predictions"
_BASELINE = "The row that contributions start from, in place of the training mean"
_NUMBERS = {float, int, type(None)}
_ONE_GOOD = b'"good",'
_FLAG_VALUES = 4  # A flag takes about as long to encode as this many numbers.
_ROWS_AT_ONCE = 2048
_SPARE = 256  # Brackets or commas that a body's other fields may hold.
_PARSER_ERRORS = msgspec.DecodeError, UnicodeDecodeError, RecursionError

Reading = float | str | bool | None
NamedRow = dict[str, Reading]
_Items = list[Reading | list[Reading | list[Reading] | NamedRow] | NamedRow]
_Features = _Items | NamedRow
Rows = list[list[Reading] | NamedRow]
_AssetName = Annotated[str, Meta(max_length=MAX_NAME)]
Asset = Annotated[_AssetName | None, Meta(description=_ASSET)]
_Assets = Annotated[
    _AssetName | list[_AssetName | None] | None,
    Meta(description=f"{_ASSET}. A list has one for each row or window."),
]


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Rows of sensor readings to predict from."""

    features: Annotated[_Features, Meta(description=_FEATURES)]
    intervals: Annotated[bool, Meta(description="Adds 90% intervals")] = False
    asset: _Assets = None
    history: Annotated[Rows | None, Meta(description=_HISTORY)] = None
    check_sensors: Annotated[bool, Meta(description="Adds flags for faulty sensors")] = False
    explain: Annotated[bool, Meta(description="Adds each input's contribution")] = False
    baseline: Annotated[list[Reading] | NamedRow | None, Meta(description=_BASELINE)] = None


class _LazyRequest(PredictRequest):
    features: list[msgspec.Raw] | NamedRow  # type: ignore[assignment]
    history: list[msgspec.Raw] | None = None  # type: ignore[assignment]


_decode = msgspec.json.Decoder(PredictRequest).decode
_decode_lazily = msgspec.json.Decoder(_LazyRequest).decode
_decode_rows = msgspec.json.Decoder(_Items).decode


class PredictionCodec:
    """Decodes the requests of the /predict routes, and encodes their responses."""

    def is_slow_to_decode(self, body: bytes, headers: Headers) -> bool:
        """Returns whether the body is too long to parse on the event loop."""
        return len(body) > LARGE_BYTES

    def decode(
        self, body: bytes, headers: Headers, model: ServedModel, max_rows: int
    ) -> InferenceRequest:
        """Parses a request with the native parser or, if that declines, in Python."""
        body = body.removeprefix(codecs.BOM_UTF8)
        return decode_natively(body, model, max_rows) or decode_in_python(body, model, max_rows)

    def encode(
        self, model: ServedModel, request: InferenceRequest, result: InferenceResult
    ) -> Encoded:
        """Encodes the predictions with their quality, their flags and any optional fields."""
        document = {
            "model": model.name,
            "version": model.version,
            "outputs": model.predictor.outputs,
            "predictions": _encode_predictions(model.card, result.predictions),
        }
        if result.raw is not None:
            document["raw"] = _encode_predictions(model.card, result.raw)
        if result.lower is not None and result.upper is not None:
            document["lower"], document["upper"] = map(array_list, (result.lower, result.upper))
        if result.contributions is not None:
            document["baseline"] = result.baseline
            document["contributions"] = array_list(result.contributions)
        if result.note:
            document["note"] = result.note
        document["quality"], document["flags"] = _encode_quality(result.quality.tobytes()), []
        if (flags := result.all_flags(len(model.predictor.inputs))) is not None:
            describe = partial(_encode_flags, flags, model.predictor.inputs)
            document["flags"] = lazy_list(flags.size, describe, _FLAG_VALUES)
        return JSON_TYPE, dump(document)


def decode_natively(body: bytes, model: ServedModel, max_rows: int) -> InferenceRequest | None:
    """Parses the rows in C++. Returns None unless the request is certainly valid."""
    if model.row_reader is None or not (parsed := model.row_reader.read(body, max_rows)):
        return None
    readings, window, other_fields = parsed
    if other_fields is None and not window:
        return InferenceRequest(readings)
    if other_fields and len(other_fields) > LARGE_BYTES:
        return None
    try:
        fields = _decode(other_fields) if other_fields else PredictRequest([])
    except _PARSER_ERRORS:
        return None
    if window:
        windows = Fleet.of_windows(readings.reshape(-1, window, readings.shape[1]))
        return _build_request(windows, fields, model.card, max_rows)
    return _build_request(readings, fields, model.card, max_rows)


def decode_in_python(body: bytes, model: ServedModel, max_rows: int) -> InferenceRequest:
    """Parses a request, or raises its error. The native parser must agree with this one."""
    card = model.card
    try:
        if len(body) > LARGE_BYTES:
            _check_size_before_parsing(body, card.inputs, max_rows)
            fields: Any = _decode_lazily(body)
            rows = fields.features
            if rows and isinstance(rows, list) and bytes(rows[0])[:1] in b"[{":  # Not a flat row.
                features = _rows_or_windows(rows, card.inputs, max_rows)
                return _build_request(features, fields, card, max_rows)
        parsed = _decode(body)
    except _PARSER_ERRORS:
        raise diagnose(body, PredictRequest, _EXPECTED) from None
    if not (items := parsed.features):
        raise InvalidError(("features",), "too_short", "features is empty; send at least one row")
    if isinstance(items, dict) or not isinstance(items[0], list | dict):
        return _build_request(_one_row(items, card.inputs, "features"), parsed, card, max_rows)
    return _build_request(_rows_or_windows(items, card.inputs, max_rows), parsed, card, max_rows)


def _build_request(
    features: Float64Array | Fleet, fields: PredictRequest, card: ModelCard, max_rows: int
) -> InferenceRequest:
    readings = features.readings if isinstance(features, Fleet) else features
    request = InferenceRequest(readings, fields.intervals)
    if fields.history:
        request.history = _rows_array(fields.history, card.inputs, ("history",), max_rows)
    elif fields.history is not None:  # Even an empty history says that the rows are consecutive.
        request.history = np.empty((0, len(card.inputs)))
    request.check_sensors, request.explain = fields.check_sensors, fields.explain
    if fields.baseline is not None:
        if not fields.explain:
            raise InvalidError(("baseline",), "misplaced", "baseline needs explain")
        request.baseline = _one_row(fields.baseline, card.inputs, "baseline")
    if isinstance(features, Fleet):
        request.set_windows(features, card)
    if isinstance(fields.asset, list):
        request.set_assets(fields.asset, card)
    else:
        request.asset = fields.asset
    return request


def _rows_or_windows(
    items: list[Any], columns: list[Column], max_rows: int
) -> Float64Array | Fleet:
    """Converts `features`, whose first item says whether it is a list of rows or of windows."""
    first = _parsed(items[:1])[0]
    if not (first and isinstance(first, list) and isinstance(first[0], list | dict)):
        return _rows_array(items, columns, ("features",), max_rows)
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


def _rows_array(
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


def _one_row(row: object, columns: list[Column], field: str) -> Float64Array:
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


def _check_size_before_parsing(body: bytes, columns: list[Column], max_rows: int) -> None:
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


def _encode_predictions(card: ModelCard, predictions: Float32Array) -> Any:
    """Returns the rows for `dump`, with text for categories and integers for whole numbers."""
    if not card.is_typed:
        return array_list(predictions)

    def rows(part: slice) -> list[Any]:
        columns = (
            map(column.shown, values.tolist()) if column.is_discrete else values.astype(np.float32)
            for column, values in zip(card.outputs, predictions[part].T, strict=True)
        )
        return [*zip(*columns, strict=True)]

    return lazy_list(len(predictions), rows, _FLAG_VALUES * len(card.outputs))


def _encode_quality(codes: bytes) -> Any:
    if codes.count(GOOD) == len(codes) <= LARGE_BYTES // len(_ONE_GOOD):
        return orjson.Fragment(b"[%s]" % (_ONE_GOOD * len(codes))[:-1])
    return lazy_list(len(codes), lambda part: [QUALITIES[code] for code in codes[part]])


def _encode_flags(flags: Codes, inputs: list[str], part: slice) -> list[dict[str, Any]]:
    flat, width, names = flags.ravel(), flags.shape[1], [*inputs, None]
    indices = np.flatnonzero(flat[part]) + part.start
    return [
        {"row": index // width, "input": names[index % width], "code": FLAG_CODES[code]}
        for index, code in zip(indices.tolist(), flat[indices].tolist(), strict=True)
    ]
