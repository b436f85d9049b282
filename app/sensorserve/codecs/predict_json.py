"""The JSON of POST /predict. A missing reading is null in JSON, and NaN in an array."""

import codecs
import contextlib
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
from sensorserve.codecs.validation_errors import diagnose, unknown_key
from sensorserve.common.arrays import Codes, Float64Array
from sensorserve.errors import InvalidError, Place
from sensorserve.feedback.observation import MAX_NAME
from sensorserve.inference.request import InferenceRequest, check_row_count, too_many_rows
from sensorserve.inference.result import FLAG_CODES, GOOD, QUALITIES, InferenceResult
from sensorserve.inference.served_model import ServedModel

_EXPECTED = {  # What each optional field must be, for error messages.
    "asset": f"text of at most {MAX_NAME} characters",
    "history": "a list of rows",
    "baseline": "one row",
} | dict.fromkeys(("intervals", "check_sensors", "explain"), "true or false")
_FEATURES = (
    "One row or a list of rows. A row is a list in the model's input order, or an object with "
    "every input's name. null is a missing reading."
)
_HISTORY = (
    "The rows before the first of `features`, oldest first. They get no prediction. A model uses "
    "the last `window` - 1 of them, and the sensor checks use more."
)
_BASELINE = "The row that contributions start from, in place of the training mean"
_ONE_GOOD = b'"good",'
_FLAG_VALUES = 4  # A flag takes about as long to encode as this many numbers.
_ROWS_AT_ONCE = 2048
_SPARE = 256  # Brackets or commas that a body's other fields may hold.
_PARSER_ERRORS = msgspec.DecodeError, UnicodeDecodeError, RecursionError

Reading = float | None
NamedRow = dict[str, Reading]
_Items = list[Reading | list[Reading] | NamedRow]
_Features = _Items | NamedRow
Rows = list[list[Reading] | NamedRow]
_AssetName = Annotated[str, Meta(max_length=MAX_NAME)]
Asset = Annotated[_AssetName | None, Meta(description="Whose lab values correct the predictions")]


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Rows of sensor readings to predict from."""

    features: Annotated[_Features, Meta(description=_FEATURES)]
    intervals: Annotated[bool, Meta(description="Adds 90% intervals")] = False
    asset: Asset = None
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
            "predictions": array_list(result.predictions),
        }
        if result.raw is not None:
            document["raw"] = array_list(result.raw)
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
    readings, other_fields = parsed
    if other_fields is None:
        return InferenceRequest(readings)
    if len(other_fields) > LARGE_BYTES:
        return None
    try:
        fields = _decode(other_fields)
    except _PARSER_ERRORS:
        return None
    return _build_request(readings, fields, model.predictor.inputs, max_rows)


def decode_in_python(body: bytes, model: ServedModel, max_rows: int) -> InferenceRequest:
    """Parses a request, or raises its error. The native parser must agree with this one."""
    names = model.predictor.inputs
    try:
        if len(body) > LARGE_BYTES:
            _check_size_before_parsing(body, names, max_rows)
            fields: Any = _decode_lazily(body)
            rows = fields.features
            if rows and isinstance(rows, list) and bytes(rows[0])[:1] in b"[{":  # Not a flat row.
                readings = _rows_array(rows, names, "features", max_rows)
                return _build_request(readings, fields, names, max_rows)
        parsed = _decode(body)
    except _PARSER_ERRORS:
        raise diagnose(body, PredictRequest, _EXPECTED) from None
    readings = _parsed_to_array(parsed.features, names, max_rows)
    return _build_request(readings, parsed, names, max_rows)


def _build_request(
    readings: Float64Array, fields: PredictRequest, names: list[str], max_rows: int
) -> InferenceRequest:
    request = InferenceRequest(readings, fields.intervals, fields.asset)
    if fields.history:
        request.history = _rows_array(fields.history, names, "history", max_rows)
    elif fields.history is not None:  # Even an empty history says that the rows are consecutive.
        request.history = np.empty((0, len(names)))
    request.check_sensors, request.explain = fields.check_sensors, fields.explain
    if fields.baseline is not None:
        if not fields.explain:
            raise InvalidError(("baseline",), "misplaced", "baseline needs explain")
        request.baseline = np.array([ordered_row(fields.baseline, names, ("baseline",))], float)
    return request


def _parsed_to_array(features: _Features, names: list[str], max_rows: int) -> Float64Array:
    if not features:
        raise InvalidError(("features",), "too_short", "features is empty; send at least one row")
    if isinstance(features, dict) or not isinstance(features[0], list | dict):
        return np.array([ordered_row(features, names, ("features",))], dtype=np.float64)
    return _rows_array(features, names, "features", max_rows)


def _rows_array(rows: Sequence[Any], names: list[str], field: str, max_rows: int) -> Float64Array:
    """Converts rows. Raw ones are parsed in chunks, so that the event loop can take the GIL."""
    check_row_count(len(rows), max_rows)
    if not isinstance(rows[0], msgspec.Raw):
        return _to_array(rows, names, field, 0)
    readings = np.empty((len(rows), len(names)))
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = _decode_rows(b"[%s]" % b",".join(rows[first : first + _ROWS_AT_ONCE]))
        readings[first : first + len(part)] = _to_array(part, names, field, first)
    return readings


def _to_array(rows: Sequence[Any], names: list[str], field: str, first: int) -> Float64Array:
    if {*map(type, rows)} != {list} or {*map(len, rows)} != {len(names)}:
        rows = [ordered_row(row, names, (field, i)) for i, row in enumerate(rows, first)]
    count = len(rows) * len(names)
    return np.fromiter(chain.from_iterable(rows), np.float64, count).reshape(len(rows), -1)


def ordered_row(row: object, names: list[str], place: Place) -> list[Reading]:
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
    for i, reading in enumerate(row):
        if isinstance(reading, list | dict):
            raise InvalidError((*place, i), "float_type", "A reading must be a number or null")
    return row


def _check_size_before_parsing(body: bytes, names: list[str], max_rows: int) -> None:
    """Refuses JSON with far too many rows or values, by counting its brackets and commas.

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
    """Returns an upper bound on the number of lists and objects in JSON text."""
    return text.count(b"[") + text.count(b"{")


def _wrong_length(place: Place, names: list[str], count: str) -> InvalidError:
    message = f"A row needs {len(names)} readings ({', '.join(names)}), not {count}"
    return InvalidError(place, "row_length", message)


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
