"""The JSON of POST /predict. The request is defined once, for parsing, errors and the schema."""

import codecs
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
from msgspec import Meta
from numpy.typing import NDArray

from sensorserve.codecs import rows
from sensorserve.codecs.codec import JSON_TYPE, LARGE_BYTES, Encoded, Headers
from sensorserve.codecs.json_parts import array_list, dump, long_list
from sensorserve.codecs.validation_errors import explain
from sensorserve.errors import InvalidError
from sensorserve.feedback.observation import MAX_NAME
from sensorserve.model.result import FLAG_CODES, GOOD, QUALITIES, InferenceResult
from sensorserve.serving.catalog import ServedModel
from sensorserve.serving.request import InferenceRequest

Asset = Annotated[
    Annotated[str, Meta(max_length=MAX_NAME)] | None,
    Meta(description=f"text of at most {MAX_NAME} characters: whose lab values apply"),
]
Intervals = Annotated[bool, Meta(description="true or false: whether to give 90% intervals")]
_FEATURES = (
    "one row or a list of rows. A row is a list in the model's input order, or an object with "
    "every input's name. null is a missing reading."
)
_HISTORY = (
    "a list of rows: those before the first of `features`, oldest first. They get no answer. A "
    "model uses the last `window` - 1 of them, and the sensor checks use more."
)
CheckSensors = Annotated[
    bool,
    Meta(description="true or false: whether to flag frozen, spiking and inconsistent sensors"),
]
_EXPLAIN = "true or false: whether to give each input's contribution"
_BASELINE = "one row: what the contributions start from, in place of the training mean"
_ONE_GOOD = b'"good",'
_FLAG_VALUES = 4  # A flag takes about as long to write as so many numbers.


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True):
    features: Annotated[rows.Features, Meta(description=_FEATURES)]
    intervals: Intervals = False
    asset: Asset = None
    history: Annotated[rows.Rows | None, Meta(description=_HISTORY)] = None
    check_sensors: CheckSensors = False
    explain: Annotated[bool, Meta(description=_EXPLAIN)] = False
    baseline: Annotated[list[rows.Reading] | rows.NamedRow | None, Meta(description=_BASELINE)] = (
        None
    )


class _Unparsed(PredictRequest):
    features: list[msgspec.Raw] | rows.NamedRow  # type: ignore[assignment]
    history: list[msgspec.Raw] | None = None  # type: ignore[assignment]


_decode, _split = (msgspec.json.Decoder(shape).decode for shape in (PredictRequest, _Unparsed))
_PARSER_ERRORS = msgspec.DecodeError, UnicodeDecodeError, RecursionError


class PredictionCodec:
    def is_slow_to_decode(self, body: bytes, headers: Headers) -> bool:
        return len(body) > LARGE_BYTES

    def decode(
        self, body: bytes, headers: Headers, model: ServedModel, max_rows: int
    ) -> InferenceRequest:
        body = body.removeprefix(codecs.BOM_UTF8)
        return decode_natively(body, model, max_rows) or decode_in_python(body, model, max_rows)

    def encode(
        self, model: ServedModel, request: InferenceRequest, result: InferenceResult
    ) -> Encoded:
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
        document["quality"], document["flags"] = _quality(result.quality.tobytes()), []
        if (flags := result.all_flags(len(model.predictor.inputs))) is not None:
            describe = partial(_flags, flags, model.predictor.inputs)
            document["flags"] = long_list(flags.size, describe, _FLAG_VALUES)
        return JSON_TYPE, dump(document)


def decode_natively(body: bytes, model: ServedModel, max_rows: int) -> InferenceRequest | None:
    """Reads the rows in the extension. Returns None unless the request is certainly valid."""
    if model.row_reader is None or not (found := model.row_reader.read(body, max_rows)):
        return None
    readings, rest = found
    if rest is None:
        return InferenceRequest(readings)
    if len(rest) > LARGE_BYTES:
        return None
    try:
        fields = _decode(rest)
    except _PARSER_ERRORS:
        return None
    return _request(readings, fields, model.predictor.inputs, max_rows)


def decode_in_python(body: bytes, model: ServedModel, max_rows: int) -> InferenceRequest:
    """Decides what is valid and words every error. The native parser must agree with it."""
    names = model.predictor.inputs
    try:
        if len(body) > LARGE_BYTES:
            rows.refuse_floods(body, names, max_rows)
            fields: Any = _split(body)
            if (readings := rows.from_unparsed(fields.features, names, max_rows)) is not None:
                return _request(readings, fields, names, max_rows)
        whole = _decode(body)
    except _PARSER_ERRORS:
        raise explain(body, PredictRequest) from None
    readings = rows.from_parsed(whole.features, names, max_rows)
    return _request(readings, whole, names, max_rows)


def _request(
    readings: NDArray[np.float64], fields: PredictRequest, names: list[str], max_rows: int
) -> InferenceRequest:
    request = InferenceRequest(readings, fields.intervals, fields.asset)
    request.history = rows.history(fields.history, names, max_rows)
    request.check_sensors, request.explain = fields.check_sensors, fields.explain
    if fields.baseline is not None:
        if not fields.explain:
            raise InvalidError(("baseline",), "misplaced", "baseline needs explain")
        request.baseline = np.array([rows.in_order(fields.baseline, names, ("baseline",))], float)
    return request


def _quality(codes: bytes) -> Any:
    if codes.count(GOOD) == len(codes) <= LARGE_BYTES // len(_ONE_GOOD):
        return orjson.Fragment(b"[%s]" % (_ONE_GOOD * len(codes))[:-1])
    return long_list(len(codes), lambda part: [QUALITIES[code] for code in codes[part]])


def _flags(flags: NDArray[np.uint8], inputs: list[str], part: slice) -> list[dict[str, Any]]:
    flat, width, names = flags.ravel(), flags.shape[1], [*inputs, None]
    places = np.flatnonzero(flat[part]) + part.start
    return [
        {"row": place // width, "input": names[place % width], "code": FLAG_CODES[code]}
        for place, code in zip(places.tolist(), flat[places].tolist(), strict=True)
    ]
