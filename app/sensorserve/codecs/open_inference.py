"""The Open Inference Protocol's request, and the way from its tensors to rows of readings.

The Open Inference Protocol's bodies, in JSON or with binary tensors.
"""

import json
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import orjson
from msgspec import Meta, Struct
from numpy.typing import NDArray

from sensorserve.codecs.codec import JSON_TYPE, LARGE_BYTES, Encoded, Headers
from sensorserve.codecs.json_parts import array_list, dump
from sensorserve.codecs.predict_json import Asset, count_brackets
from sensorserve.common.arrays import Float64Array
from sensorserve.errors import InvalidError
from sensorserve.inference.request import InferenceRequest, check_row_count, too_many_rows
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel

Datatype = Literal[
    "FP16", "FP32", "FP64", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"
]
_Size = Annotated[int, Meta(ge=0, le=2**62)]

_JSON_LENGTH = b"inference-header-content-length"
_USUAL, _BOUNDS = ("predictions", "quality"), ("lower", "upper")
_OWN = (*_USUAL, *_BOUNDS, "flags")


class InferParameters(Struct, frozen=True):
    timeout: Annotated[_Size | None, Meta(description="Microseconds; 0 is no limit")] = None
    asset: Asset = None
    intervals: Annotated[bool | None, Meta(description="Adds lower and upper")] = None
    check_sensors: Annotated[bool | None, Meta(description="Adds flags 4 to 6")] = None
    explain: Annotated[bool | None, Meta(description="Refused")] = None
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    shared_memory_region: Annotated[str | None, Meta(description="Refused")] = None
    classification: Annotated[int | None, Meta(description="Refused")] = None

    def __post_init__(self) -> None:
        if self.shared_memory_region is not None or self.classification:
            raise ValueError("shared memory and classification are not supported")
        if self.explain:
            raise ValueError("explain is only offered by the JSON routes")


NO_PARAMETERS = InferParameters()


class InferInput(Struct):
    name: Annotated[str, Meta(description="features, history, or one of the model's inputs")]
    datatype: Datatype
    shape: Annotated[list[_Size], Meta(min_length=1, max_length=2, description="Rows, then inputs")]
    data: list[float | list[float | None] | None] | None = None
    parameters: InferParameters | None = None


class WantedOutput(Struct):
    name: Annotated[str, Meta(description="predictions, quality, lower, upper, flags or an output")]
    parameters: InferParameters | None = None


class InferRequest(Struct):
    inputs: list[InferInput]
    id: Annotated[str, Meta(max_length=1024)] | None = None
    outputs: list[WantedOutput] | None = None
    parameters: InferParameters | None = None
    history: Annotated[Any, Meta(description="Refused: it belongs in inputs")] = None
    asset: Annotated[Any, Meta(description="Refused: it belongs in parameters")] = None
    intervals: Annotated[Any, Meta(description="Refused: it belongs in parameters")] = None
    check_sensors: Annotated[Any, Meta(description="Refused: it belongs in parameters")] = None

    def __post_init__(self) -> None:
        """Refuses our own parameters where they would be ignored."""
        if self.history is not None:
            raise ValueError("history belongs in inputs, as a second tensor")
        tensors: list[InferInput | WantedOutput] = [*self.inputs, *(self.outputs or ())]
        places: list[Any] = [self, *(tensor.parameters for tensor in tensors)]
        if any(
            place and (place.asset or place.intervals or place.check_sensors) for place in places
        ):
            raise ValueError(
                "check_sensors, asset and intervals belong in the request's own parameters"
            )


def to_rows(
    tensors: list[InferInput], binary: memoryview, names: list[str], max_rows: int
) -> tuple[Float64Array, Float64Array | None]:
    """Returns the readings and any history, from one matrix or from a tensor for each input."""
    by_column = _is_by_column(tensors, names)
    columns, width = set(names if by_column else ()), len(names)
    arrays = {}
    for tensor in tensors:
        (rows, *rest), is_column = tensor.shape, tensor.name in columns
        fits = rest in ([], [1]) if is_column else rest == [width]
        if not fits or (rows == 0 and (is_column or tensor.name == "features")):
            wanted = "[rows] or [rows, 1]" if is_column else f"[rows, {width}]"
            raise invalid(f"{tensor.name} must have shape {wanted}, not {tensor.shape}")
        check_row_count(rows, max_rows)
        size = (tensor.parameters or NO_PARAMETERS).binary_data_size or 0
        size = len(binary) if tensor is tensors[-1] else size
        arrays[tensor.name] = _values(tensor, binary[:size], rows, 1 if is_column else width)
        binary = binary[size:]
    if not by_column:
        return arrays["features"], arrays.get("history")
    parts = [arrays.pop(name) for name in names]
    for name, part in zip(names, parts, strict=True):
        if len(part) != len(parts[0]):
            raise invalid(f"{name} has {len(part):,} rows, but {names[0]} has {len(parts[0]):,}")
    return np.hstack(parts), arrays.get("history")


def _is_by_column(tensors: list[InferInput], names: list[str]) -> bool:
    given = [tensor.name for tensor in tensors]
    if given == ["features"]:
        return False
    found, known = set(given), set(names)
    if len(found) < len(given):
        raise invalid("Two tensors in inputs have the same name")
    if found - {"history"} <= known <= found:
        return True
    if found == {"features", "history"}:
        return False
    if lacking := [name for name in names if name not in found]:
        fault = f"There is none for {lacking[0]!r}"
    else:
        extra = next(i for i, name in enumerate(given) if name not in known and name != "history")
        fault = f"inputs[{extra}] is none of these"
    raise invalid(
        "The inputs are features, or else a tensor for each of the model's inputs; and perhaps "
        f"history. {fault}"
    )


def _values(tensor: InferInput, binary: memoryview, rows: int, width: int) -> Float64Array:
    size = (tensor.parameters or NO_PARAMETERS).binary_data_size
    if (tensor.data is None) == (size is None):
        raise invalid(f"{tensor.name} needs either data or parameters.binary_data_size")
    if tensor.data is None:
        dtype = np.dtype(tensor.datatype.lower().replace("fp", "float")).newbyteorder("<")
        if not (needed := rows * width * dtype.itemsize) == size == len(binary):
            raise invalid(
                f"Its shape needs {needed:,} bytes, but binary_data_size is {size:,} and "
                f"{len(binary):,} follow the JSON"
            )
        with np.errstate(invalid="ignore"):  # A signalling NaN is a missing reading too.
            return np.frombuffer(binary, dtype).astype(np.float64).reshape(rows, width)
    data: list[Any] = tensor.data
    kinds = {*map(type, data)}
    if kinds == {list} and len(data) == rows and {*map(len, data)} == {width} and not binary:
        return np.fromiter(chain.from_iterable(data), np.float64, rows * width).reshape(rows, width)
    if list in kinds or len(data) != rows * width or binary:
        raise invalid(f"data must hold just {rows:,} rows of {width} values, flat or nested")
    return np.fromiter(data, np.float64, len(data)).reshape(rows, width)


def invalid(message: str) -> InvalidError:
    return InvalidError((), "value_error", message)


@dataclass(slots=True, kw_only=True)
class TensorRequest(InferenceRequest):
    id: str | None
    outputs: dict[str, bool]  # Each output that is wanted, and whether it is to be binary.


_decode = msgspec.json.Decoder(InferRequest).decode


class OpenInferenceCodec:
    def is_slow_to_decode(self, body: bytes, headers: Headers) -> bool:
        # Binary tensors only need converting, so several times as many bytes are still quick.
        mostly_binary = 0 < len(headers.get(_JSON_LENGTH, b"")) <= 4
        return len(body) > LARGE_BYTES * (4 if mostly_binary else 1)

    def decode(
        self, body: bytes, headers: Headers, model: ServedModel, max_rows: int
    ) -> TensorRequest:
        width, header = len(model.card.inputs), headers.get(_JSON_LENGTH, b"%d" % len(body))
        if not (header.isdigit() and len(header) < 19 and (length := int(header)) <= len(body)):
            raise invalid("Inference-Header-Content-Length must be a length within the body")
        if length == 0 and _JSON_LENGTH in headers:  # The body is one raw tensor.
            binary = InferParameters(binary_data_size=len(body), binary_data_output=True)
            raw = InferInput("features", "FP32", [len(body) // (4 * width), width], None, binary)
            fields = InferRequest([raw], parameters=binary)
        else:
            fields = _parse_json(body[:length], model, max_rows)
        options, names = fields.parameters or NO_PARAMETERS, model.predictor.inputs
        readings, history = to_rows(fields.inputs, memoryview(body)[length:], names, max_rows)
        outputs = _wanted(fields.outputs or [], options)
        if fields.outputs and not outputs.keys() <= {*_OWN, *model.predictor.outputs}:
            raise invalid(f"The outputs are {', '.join(_OWN)}, and each of the model's by its name")
        return TensorRequest(
            readings,
            history=history,
            intervals=not outputs.keys().isdisjoint(_BOUNDS),
            asset=options.asset,
            check_sensors=bool(options.check_sensors),
            timeout_seconds=(options.timeout or 0) / 1e6 or None,
            id=fields.id,
            outputs=outputs,
        )

    def encode(
        self, model: ServedModel, request: TensorRequest, result: InferenceResult
    ) -> Encoded:
        outputs, binary = [], []
        for name, as_binary in request.outputs.items():
            values = _output(model, result, name)
            datatype = "UINT8" if values.dtype == np.uint8 else "FP32"
            output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
            if as_binary:
                binary.append(values.ravel().view(np.uint8))
                output["parameters"] = {"binary_data_size": values.nbytes}
            else:
                output["data"] = array_list(values.ravel())
            outputs.append(output)
        document: dict[str, Any] = {
            "model_name": model.name,
            "model_version": model.version,
            "outputs": outputs,
        }
        if request.id is not None:
            document["id"] = request.id
        if result.note:
            document["parameters"] = {"note": result.note}
        if not binary:
            return JSON_TYPE, dump(document)
        text = b"".join(dump(document))  # Its length goes in a header.
        headers = (b"content-type", b"application/octet-stream"), (_JSON_LENGTH, b"%d" % len(text))
        parts = (
            bytes(each[first : first + LARGE_BYTES])
            for each in (memoryview(text), *(array.data for array in binary))
            for first in range(0, len(each), LARGE_BYTES)
        )
        return headers, parts


def _wanted(outputs: list[WantedOutput], options: InferParameters) -> dict[str, bool]:
    usual = bool(options.binary_data_output)
    wanted: dict[str, bool] = {} if outputs else dict.fromkeys(_USUAL, usual)
    for output in outputs:
        own = (output.parameters or NO_PARAMETERS).binary_data
        wanted[output.name] = usual if own is None else own
    for name in _BOUNDS if options.intervals else ():
        wanted.setdefault(name, wanted.get("predictions", usual))
    return wanted


def _parse_json(text: bytes, model: ServedModel, max_rows: int) -> InferRequest:
    width = len(model.card.inputs)
    spare = 16 * (width + len(model.card.outputs))  # For the fields of a tensor for each column.
    if len(text) > max_rows and (
        count_brackets(text) > max_rows + 256 + spare
        or text.count(b",") > max_rows * width + 2048 + spare
    ):
        raise too_many_rows(max_rows, "has more rows, or more nesting,")
    try:
        try:
            return _decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Clients write a missing reading as NaN, which is not JSON.
            request = msgspec.convert(json.loads(text), InferRequest)
            orjson.dumps(request.id)  # It refuses a lone surrogate, which could not be sent back.
            return request
    except msgspec.ValidationError as error:
        what, _, place = str(error).rpartition(" - at ")
        if what.startswith("Invalid enum"):  # It would quote the body.
            what = "A datatype must be FP16, FP32, FP64, or INT or UINT of 8, 16, 32 or 64 bits"
        raise invalid(f"{what}: see {place}" if what else place) from None
    except json.JSONDecodeError as error:
        raise invalid(f"The body is not JSON: {error.msg} at byte {error.pos}") from None
    except (ValueError, TypeError, RecursionError):
        raise invalid("The body is not UTF-8 JSON, or is nested too deeply") from None


def _output(model: ServedModel, result: InferenceResult, name: str) -> NDArray[Any]:
    if name == "flags":
        flags = np.zeros((len(result.quality), len(model.card.inputs) + 1), np.uint8)
        if (found := result.all_flags(len(model.card.inputs))) is not None:
            flags[:, : found.shape[1]] = found
        return flags
    if name in _OWN:
        return np.asarray(getattr(result, name))
    return result.predictions[:, [model.predictor.outputs.index(name)]]
