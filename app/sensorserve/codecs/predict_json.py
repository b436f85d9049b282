"""The JSON of POST /predict. A missing reading is null in JSON, and NaN in an array."""

import codecs
import re
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
from msgspec import Meta

from sensorserve.codecs.codec import JSON_TYPE, LARGE_BYTES, Encoded, Headers
from sensorserve.codecs.json_parts import array_list, dump, lazy_list
from sensorserve.codecs.json_rows import (
    Items,
    NamedRow,
    Reading,
    Rows,
    check_size_before_parsing,
    one_row,
    rows_array,
    rows_or_windows,
)
from sensorserve.codecs.validation_errors import diagnose
from sensorserve.common.arrays import Codes, Float32Array, Float64Array
from sensorserve.errors import InvalidError
from sensorserve.extension.bindings.host_code import RowReader
from sensorserve.feedback.observation import MAX_NAME
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import FLAG_CODES, GOOD, QUALITIES, InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import ModelCard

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
_LIST_OF_ROWS = re.compile(rb"\[\s*[\[{]")
_ONE_GOOD = b'"good",'
_FLAG_VALUES = 4  # A flag takes about as long to encode as this many numbers.
_PARSER_ERRORS = msgspec.DecodeError, UnicodeDecodeError, RecursionError

_Features = Items | NamedRow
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


class _RawHistoryRequest(PredictRequest):
    history: msgspec.Raw = msgspec.Raw(b"null")  # type: ignore[assignment]


_decode_but_history = msgspec.json.Decoder(_RawHistoryRequest).decode
_decode = msgspec.json.Decoder(PredictRequest).decode
_decode_lazily = msgspec.json.Decoder(_LazyRequest).decode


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
        fields = _other_fields(other_fields, model.row_reader, max_rows)
    except _PARSER_ERRORS:
        return None
    if window:
        windows = Fleet.of_windows(readings.reshape(-1, window, readings.shape[1]))
        return _build_request(windows, fields, model.card, max_rows)
    return _build_request(readings, fields, model.card, max_rows)


def _other_fields(text: bytes | None, reader: RowReader, max_rows: int) -> Any:
    """Parses what a body holds beside its features. A history becomes an array, natively."""
    if text is None:
        return PredictRequest([])
    if b'"history"' in text:
        fields: Any = _decode_but_history(text)
        is_rows = _LIST_OF_ROWS.match(fields.history)
        parsed = is_rows and reader.read(b'{"features":%s}' % fields.history, max_rows)
        if parsed and not parsed[1]:
            fields.history = parsed[0]
            return fields
    return _decode(text)


def decode_in_python(body: bytes, model: ServedModel, max_rows: int) -> InferenceRequest:
    """Parses a request, or raises its error. The native parser must agree with this one."""
    card = model.card
    try:
        if len(body) > LARGE_BYTES:
            check_size_before_parsing(body, card.inputs, max_rows)
            fields: Any = _decode_lazily(body)
            rows = fields.features
            if rows and isinstance(rows, list) and bytes(rows[0])[:1] in b"[{":  # Not a flat row.
                features = rows_or_windows(rows, card.inputs, max_rows)
                return _build_request(features, fields, card, max_rows)
        parsed = _decode(body)
    except _PARSER_ERRORS:
        raise diagnose(body, PredictRequest, _EXPECTED) from None
    if not (items := parsed.features):
        raise InvalidError(("features",), "too_short", "features is empty; send at least one row")
    if isinstance(items, dict) or not isinstance(items[0], list | dict):
        return _build_request(one_row(items, card.inputs, "features"), parsed, card, max_rows)
    return _build_request(rows_or_windows(items, card.inputs, max_rows), parsed, card, max_rows)


def _build_request(
    features: Float64Array | Fleet, fields: PredictRequest, card: ModelCard, max_rows: int
) -> InferenceRequest:
    readings = features if isinstance(features, np.ndarray) else features.readings
    request = InferenceRequest(readings, fields.intervals)
    if isinstance(fields.history, np.ndarray):
        request.history = fields.history
    elif fields.history:
        request.history = rows_array(fields.history, card.inputs, ("history",), max_rows)
    elif fields.history is not None:  # Even an empty history says that the rows are consecutive.
        request.history = np.empty((0, len(card.inputs)))
    request.check_sensors, request.explain = fields.check_sensors, fields.explain
    if fields.baseline is not None:
        if not fields.explain:
            raise InvalidError(("baseline",), "misplaced", "baseline needs explain")
        request.baseline = one_row(fields.baseline, card.inputs, "baseline")
    if not isinstance(features, np.ndarray):
        request.set_windows(features, card)
    if isinstance(fields.asset, list):
        request.set_assets(fields.asset, card)
    else:
        request.asset = fields.asset
    return request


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
