"""The Open Inference Protocol's requests and responses, in JSON or with binary tensors."""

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

_Datatype = Literal[
    "FP16", "FP32", "FP64", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"
]
_Size = Annotated[int, Meta(ge=0, le=2**62)]

_JSON_LENGTH = b"inference-header-content-length"
_DEFAULT_OUTPUTS, _BOUNDS = ("predictions", "quality"), ("lower", "upper")
_BUILT_IN = (*_DEFAULT_OUTPUTS, *_BOUNDS, "flags")
_MISPLACED = "check_sensors, asset and intervals belong in the request's own parameters"


class InferParameters(Struct, frozen=True):
    """The options of a request, or of one of its tensors."""

    timeout: Annotated[_Size | None, Meta(description="Microseconds; 0 is no limit")] = None
    asset: Asset = None
    intervals: Annotated[bool | None, Meta(description="Adds lower and upper")] = None
    check_sensors: Annotated[bool | None, Meta(description="Adds the sensor flags, 4 to 6")] = None
    explain: Annotated[bool | None, Meta(description="Not supported")] = None
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    shared_memory_region: Annotated[str | None, Meta(description="Not supported")] = None
    classification: Annotated[int | None, Meta(description="Not supported")] = None

    def __post_init__(self) -> None:
        if self.shared_memory_region is not None or self.classification:
            raise ValueError("shared memory and classification are not supported")
        if self.explain:
            raise ValueError("explain is only offered by the JSON routes")


class InferInput(Struct):
    """An input tensor. Its values are in `data`, or in binary after the JSON."""

    name: Annotated[str, Meta(description="features, history, or one of the model's inputs")]
    datatype: _Datatype
    shape: Annotated[list[_Size], Meta(min_length=1, max_length=2, description="Rows, then inputs")]
    data: list[float | list[float | None] | None] | None = None
    parameters: InferParameters | None = None


class RequestedOutput(Struct):
    """An output tensor to return."""

    name: Annotated[str, Meta(description="predictions, quality, lower, upper, flags or an output")]
    parameters: InferParameters | None = None


class InferRequest(Struct):
    """Input tensors to predict from. The default outputs are predictions and quality."""

    inputs: list[InferInput]
    id: Annotated[str, Meta(max_length=1024)] | None = None
    outputs: list[RequestedOutput] | None = None
    parameters: InferParameters | None = None
    history: Annotated[Any, Meta(description="Refused: it belongs in inputs")] = None
    asset: Annotated[Any, Meta(description="Refused: it belongs in parameters")] = None
    intervals: Annotated[Any, Meta(description="Refused: it belongs in parameters")] = None
    check_sensors: Annotated[Any, Meta(description="Refused: it belongs in parameters")] = None

    def __post_init__(self) -> None:
        """Refuses sensorserve's own options in places where they would be ignored."""
        if self.history is not None:
            raise ValueError("history belongs in inputs, as a second tensor")
        tensors: list[InferInput | RequestedOutput] = [*self.inputs, *(self.outputs or ())]
        for place in (self, *(tensor.parameters for tensor in tensors)):
            if place and (place.asset or place.intervals or place.check_sensors):
                raise ValueError(_MISPLACED)


_NO_PARAMETERS = InferParameters()
_decode = msgspec.json.Decoder(InferRequest).decode


@dataclass(slots=True, kw_only=True)
class _TensorRequest(InferenceRequest):
    id: str | None
    outputs: dict[str, bool]  # For each requested output, whether to send it as binary.


class OpenInferenceCodec:
    """Decodes the requests of the /v2 infer routes, and encodes their responses."""

    def is_slow_to_decode(self, body: bytes, headers: Headers) -> bool:
        """Returns whether the body is too long for the event loop. Binary tensors are quicker."""
        mostly_binary = 0 < len(headers.get(_JSON_LENGTH, b"")) <= 4
        return len(body) > LARGE_BYTES * (4 if mostly_binary else 1)

    def decode(
        self, body: bytes, headers: Headers, model: ServedModel, max_rows: int
    ) -> _TensorRequest:
        """Parses a request: JSON, JSON followed by binary tensors, or one raw FP32 tensor."""
        width, header = len(model.card.inputs), headers.get(_JSON_LENGTH, b"%d" % len(body))
        if not (header.isdigit() and len(header) < 19 and (length := int(header)) <= len(body)):
            raise _invalid("Inference-Header-Content-Length must be a length within the body")
        if length == 0 and _JSON_LENGTH in headers:  # The body is one raw tensor.
            binary = InferParameters(binary_data_size=len(body), binary_data_output=True)
            raw = InferInput("features", "FP32", [len(body) // (4 * width), width], None, binary)
            fields = InferRequest([raw], parameters=binary)
        else:
            fields = _parse_json(body[:length], model, max_rows)
        options, names = fields.parameters or _NO_PARAMETERS, model.predictor.inputs
        readings, history = _to_rows(fields.inputs, memoryview(body)[length:], names, max_rows)
        outputs = _requested_outputs(fields.outputs or [], options)
        if fields.outputs and not outputs.keys() <= {*_BUILT_IN, *model.predictor.outputs}:
            raise _invalid(f"The outputs are {', '.join(_BUILT_IN)}, and the model's, by name")
        return _TensorRequest(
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
        self, model: ServedModel, request: _TensorRequest, result: InferenceResult
    ) -> Encoded:
        """Encodes the requested outputs, each in the JSON or as a binary tensor after it."""
        outputs, binary = [], []
        for name, as_binary in request.outputs.items():
            values = _output_values(model, result, name)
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
            bytes(view[first : first + LARGE_BYTES])
            for view in (memoryview(text), *(array.data for array in binary))
            for first in range(0, len(view), LARGE_BYTES)
        )
        return headers, parts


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
        if what.startswith("Invalid enum"):  # msgspec's message would quote the body.
            what = "A datatype must be FP16, FP32, FP64, or INT or UINT of 8, 16, 32 or 64 bits"
        raise _invalid(f"{what}: see {place}" if what else place) from None
    except json.JSONDecodeError as error:
        raise _invalid(f"The body is not JSON: {error.msg} at byte {error.pos}") from None
    except (ValueError, TypeError, RecursionError):
        raise _invalid("The body is not UTF-8 JSON, or is nested too deeply") from None


def _to_rows(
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
            shape = "[rows] or [rows, 1]" if is_column else f"[rows, {width}]"
            raise _invalid(f"{tensor.name} must have shape {shape}, not {tensor.shape}")
        check_row_count(rows, max_rows)
        size = (tensor.parameters or _NO_PARAMETERS).binary_data_size or 0
        size = len(binary) if tensor is tensors[-1] else size
        arrays[tensor.name] = _values(tensor, binary[:size], rows, 1 if is_column else width)
        binary = binary[size:]
    if not by_column:
        return arrays["features"], arrays.get("history")
    parts = [arrays.pop(name) for name in names]
    for name, part in zip(names, parts, strict=True):
        if len(part) != len(parts[0]):
            raise _invalid(f"{name} has {len(part):,} rows, but {names[0]} has {len(parts[0]):,}")
    return np.hstack(parts), arrays.get("history")


def _is_by_column(tensors: list[InferInput], names: list[str]) -> bool:
    """Returns whether each input has a tensor of its own, or raises if the names are wrong."""
    sent = [tensor.name for tensor in tensors]
    if sent == ["features"]:
        return False
    unique, inputs = set(sent), set(names)
    if len(unique) < len(sent):
        raise _invalid("Two tensors in inputs have the same name")
    if unique - {"history"} <= inputs <= unique:
        return True
    if unique == {"features", "history"}:
        return False
    if absent := [name for name in names if name not in unique]:
        detail = f"There is none for {absent[0]!r}"
    else:
        extra = next(i for i, name in enumerate(sent) if name not in inputs and name != "history")
        detail = f"inputs[{extra}] is none of these"
    raise _invalid(
        "The inputs are features, or one tensor for each of the model's inputs, with an optional "
        f"history. {detail}"
    )


def _values(tensor: InferInput, binary: memoryview, rows: int, width: int) -> Float64Array:
    """Returns one tensor's values, from its JSON `data` or from its share of the binary part."""
    size = (tensor.parameters or _NO_PARAMETERS).binary_data_size
    if (tensor.data is None) == (size is None):
        raise _invalid(f"{tensor.name} needs either data or parameters.binary_data_size")
    if tensor.data is None:
        dtype = np.dtype(tensor.datatype.lower().replace("fp", "float")).newbyteorder("<")
        if not (needed := rows * width * dtype.itemsize) == size == len(binary):
            raise _invalid(
                f"The shape needs {needed:,} bytes, but binary_data_size is {size:,} and "
                f"{len(binary):,} follow the JSON"
            )
        with np.errstate(invalid="ignore"):  # A signalling NaN is a missing reading too.
            return np.frombuffer(binary, dtype).astype(np.float64).reshape(rows, width)
    data: list[Any] = tensor.data
    kinds = {*map(type, data)}
    if kinds == {list} and len(data) == rows and {*map(len, data)} == {width} and not binary:
        return np.fromiter(chain.from_iterable(data), np.float64, rows * width).reshape(rows, width)
    if list in kinds or len(data) != rows * width or binary:
        raise _invalid(f"data must hold exactly {rows:,} rows of {width} values, flat or nested")
    return np.fromiter(data, np.float64, len(data)).reshape(rows, width)


def _requested_outputs(outputs: list[RequestedOutput], options: InferParameters) -> dict[str, bool]:
    default = bool(options.binary_data_output)
    is_binary: dict[str, bool] = {} if outputs else dict.fromkeys(_DEFAULT_OUTPUTS, default)
    for output in outputs:
        binary = (output.parameters or _NO_PARAMETERS).binary_data
        is_binary[output.name] = default if binary is None else binary
    for name in _BOUNDS if options.intervals else ():
        is_binary.setdefault(name, is_binary.get("predictions", default))
    return is_binary


def _output_values(model: ServedModel, result: InferenceResult, name: str) -> NDArray[Any]:
    if name == "flags":
        flags = np.zeros((len(result.quality), len(model.card.inputs) + 1), np.uint8)
        if (codes := result.all_flags(len(model.card.inputs))) is not None:
            flags[:, : codes.shape[1]] = codes
        return flags
    if name in _BUILT_IN:
        return np.asarray(getattr(result, name))
    return result.predictions[:, [model.predictor.outputs.index(name)]]


def _invalid(message: str) -> InvalidError:
    return InvalidError((), "value_error", message)
