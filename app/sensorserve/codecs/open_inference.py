"""The Open Inference Protocol's bodies, in JSON or with binary tensors."""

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
from sensorserve.codecs.prediction import Asset
from sensorserve.codecs.rows import count_brackets
from sensorserve.errors import InvalidError
from sensorserve.model.result import InferenceResult
from sensorserve.serving.catalog import ServedModel
from sensorserve.serving.request import InferenceRequest, check_row_count, too_many_rows

_JSON_LENGTH = b"inference-header-content-length"
_DTYPES: dict[str, np.dtype[Any]] = {"FP32": np.dtype("<f4"), "FP64": np.dtype("<f8")}
_USUAL, _BOUNDS = ("predictions", "quality"), ("lower", "upper")
_Size = Annotated[int, Meta(ge=0, le=2**62)]


class InferParameters(Struct, frozen=True):
    timeout: Annotated[_Size | None, Meta(description="Microseconds; 0 is no limit")] = None
    asset: Asset = None
    intervals: Annotated[bool | None, Meta(description="Adds lower and upper")] = None
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    shared_memory_region: Annotated[str | None, Meta(description="Refused")] = None
    classification: Annotated[int | None, Meta(description="Refused")] = None

    def __post_init__(self) -> None:
        if self.shared_memory_region is not None or self.classification:
            raise ValueError("shared memory and classification are not supported")


_NO_PARAMETERS = InferParameters()


class InferInput(Struct):
    name: Literal["features", "history"]
    datatype: Literal["FP32", "FP64"]
    shape: Annotated[tuple[_Size, _Size], Meta(description="Rows, then inputs")]
    data: list[float | list[float | None] | None] | None = None
    parameters: InferParameters | None = None


class WantedOutput(Struct):
    name: Literal["predictions", "quality", "lower", "upper"]
    parameters: InferParameters | None = None


class InferRequest(Struct):
    inputs: Annotated[list[InferInput], Meta(max_length=2)]
    id: Annotated[str, Meta(max_length=1024)] | None = None
    outputs: Annotated[list[WantedOutput], Meta(max_length=4)] | None = None
    parameters: InferParameters | None = None
    history: Annotated[Any, Meta(description="Refused: it belongs in inputs")] = None
    asset: Annotated[Any, Meta(description="Refused: it belongs in parameters")] = None
    intervals: Annotated[Any, Meta(description="Refused: it belongs in parameters")] = None

    def __post_init__(self) -> None:
        """Refuses our own parameters where they would be ignored."""
        if self.history is not None:
            raise ValueError("history belongs in inputs, as a second tensor")
        tensors: list[InferInput | WantedOutput] = [*self.inputs, *(self.outputs or ())]
        places: list[Any] = [self, *(tensor.parameters for tensor in tensors)]
        if any(place and (place.asset or place.intervals) for place in places):
            raise ValueError("asset and intervals belong in the request's own parameters")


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
            raise _invalid("Inference-Header-Content-Length must be a length within the body")
        if length == 0 and _JSON_LENGTH in headers:  # The body is one raw tensor.
            binary = InferParameters(binary_data_size=len(body), binary_data_output=True)
            raw = InferInput("features", "FP32", (len(body) // (4 * width), width), None, binary)
            fields = InferRequest([raw], parameters=binary)
        else:
            fields = _parse_json(body[:length], width, max_rows)
        if sorted(each.name for each in fields.inputs) not in (
            ["features"],
            ["features", "history"],
        ):
            raise _invalid(
                "inputs must hold one tensor named features, and may hold one named history"
            )
        options, data, arrays = fields.parameters or _NO_PARAMETERS, memoryview(body)[length:], {}
        for tensor in fields.inputs:
            rows, columns = tensor.shape
            if columns != width or (rows == 0 and tensor.name == "features"):
                shape = list(tensor.shape)
                raise _invalid(f"{tensor.name} must have shape [rows, {width}], not {shape}")
            check_row_count(rows, max_rows)
            size = (tensor.parameters or _NO_PARAMETERS).binary_data_size or 0
            size = len(data) if tensor is fields.inputs[-1] else size
            arrays[tensor.name], data = (
                _values(tensor, data[:size]).reshape(rows, width),
                data[size:],
            )
        outputs = _wanted(fields.outputs or [], options)
        return TensorRequest(
            arrays["features"],
            history=arrays.get("history"),
            intervals=not outputs.keys().isdisjoint(_BOUNDS),
            asset=options.asset,
            timeout_seconds=(options.timeout or 0) / 1e6 or None,
            id=fields.id,
            outputs=outputs,
        )

    def encode(
        self, model: ServedModel, request: TensorRequest, result: InferenceResult
    ) -> Encoded:
        outputs, binary = [], []
        for name, as_binary in request.outputs.items():
            values, datatype = getattr(result, name), "UINT8" if name == "quality" else "FP32"
            output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
            if as_binary:
                binary.append(values.ravel().view(np.uint8))
                output["parameters"] = {"binary_data_size": values.nbytes}
            else:
                output["data"] = array_list(values.ravel())
            outputs.append(output)
        document = {"model_name": model.name, "model_version": model.version, "outputs": outputs}
        if request.id is not None:
            document["id"] = request.id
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
        own = (output.parameters or _NO_PARAMETERS).binary_data
        wanted[output.name] = usual if own is None else own
    for name in _BOUNDS if options.intervals else ():
        wanted.setdefault(name, wanted.get("predictions", usual))
    return wanted


def _parse_json(text: bytes, width: int, max_rows: int) -> InferRequest:
    if len(text) > max_rows and (
        count_brackets(text) > max_rows + 256 or text.count(b",") > max_rows * width + 2048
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
            outputs = ", ".join(_USUAL + _BOUNDS)
            what = f"The inputs are features and history, in FP32 or FP64; the outputs {outputs}"
        raise _invalid(f"{what}: see {place}" if what else place) from None
    except json.JSONDecodeError as error:
        raise _invalid(f"The body is not JSON: {error.msg} at byte {error.pos}") from None
    except (ValueError, TypeError, RecursionError):
        raise _invalid("The body is not UTF-8 JSON, or is nested too deeply") from None


def _values(tensor: InferInput, binary: memoryview) -> NDArray[np.float64]:
    (rows, width), size = tensor.shape, (tensor.parameters or _NO_PARAMETERS).binary_data_size
    if (tensor.data is None) == (size is None):
        raise _invalid(f"{tensor.name} needs either data or parameters.binary_data_size")
    if tensor.data is None:
        needed = rows * width * _DTYPES[tensor.datatype].itemsize
        if not needed == size == len(binary):
            raise _invalid(
                f"Its shape needs {needed:,} bytes, but binary_data_size is {size:,} and "
                f"{len(binary):,} follow the JSON"
            )
        with np.errstate(invalid="ignore"):  # A signalling NaN is a missing reading too.
            return np.frombuffer(binary, _DTYPES[tensor.datatype]).astype(np.float64)
    data: list[Any] = tensor.data
    kinds = {*map(type, data)}
    if kinds == {list} and len(data) == rows and {*map(len, data)} == {width} and not binary:
        return np.fromiter(chain.from_iterable(data), np.float64, rows * width)
    if list in kinds or len(data) != rows * width or binary:
        raise _invalid(f"data must hold just {rows:,} rows of {width} values, flat or nested")
    return np.fromiter(data, np.float64, len(data))


def _invalid(message: str) -> InvalidError:
    return InvalidError((), "value_error", message)
