"""The Open Inference Protocol's bodies, in JSON or with binary tensors."""

import json
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import orjson
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from sensorserve.api.errors import InvalidError
from sensorserve.codecs.rows import Asset, count_brackets, too_many
from sensorserve.model.result import InferenceResult
from sensorserve.serving.catalog import ServedModel

HEADER = "inference-header-content-length"
_DTYPES: dict[str, np.dtype[Any]] = {"FP32": np.dtype("<f4"), "FP64": np.dtype("<f8")}
_Size = Annotated[int, Meta(ge=0, le=2**62)]


class _Parameters(Struct):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    timeout: _Size = 0  # Microseconds; 0 is no limit.
    asset: Asset = None
    shared_memory_region: str | None = None
    classification: int | None = None

    def __post_init__(self) -> None:
        if self.shared_memory_region is not None or self.classification:
            raise ValueError("shared memory and classification are not supported")


class _Input(Struct):
    name: Literal["features"]
    datatype: Literal["FP32", "FP64"]
    shape: tuple[_Size, _Size]
    data: list[float | list[float | None] | None] | None = None
    parameters: _Parameters = field(default_factory=_Parameters)


class _Output(Struct):
    name: Literal["predictions", "quality"]
    parameters: _Parameters = field(default_factory=_Parameters)


class Inference(Struct):
    inputs: Annotated[list[_Input], Meta(max_length=1)]
    id: Annotated[str, Meta(max_length=1024)] | None = None
    outputs: Annotated[list[_Output], Meta(max_length=2)] | None = None
    parameters: _Parameters = field(default_factory=_Parameters)

    def wanted(self) -> dict[str, bool]:
        """Each output, and whether it is to be binary."""
        outputs = self.outputs or [_Output("predictions"), _Output("quality")]
        usual = self.parameters.binary_data_output
        return {
            o.name: usual if (own := o.parameters.binary_data) is None else own for o in outputs
        }


_decode = msgspec.json.Decoder(Inference).decode


def parse_inference(
    body: bytes, header: bytes | None, width: int, max_rows: int
) -> tuple[NDArray[np.float64], Inference]:
    if header is not None and not (
        header.isdigit() and len(header) < 19 and int(header) <= len(body)
    ):
        raise _invalid("Inference-Header-Content-Length must be a length within the body")
    length = len(body) if header is None else int(header)
    if header is not None and length == 0:
        size = _Parameters(binary_data_size=len(body))
        raw = _Input("features", "FP32", (len(body) // (4 * width), width), parameters=size)
        request = Inference([raw], parameters=_Parameters(binary_data_output=True))
    else:
        request = _parse_json(body[:length], max_rows)
    if not request.inputs:
        raise _invalid("inputs must hold one tensor, named features")
    tensor = request.inputs.pop()
    rows, columns = tensor.shape
    if columns != width or rows == 0:
        raise _invalid(f"features must have shape [rows, {width}], not {list(tensor.shape)}")
    if rows > max_rows:
        raise too_many(max_rows, f"has {rows:,} rows, more")
    return _values(tensor, memoryview(body)[length:]).reshape(rows, width), request


def _parse_json(text: bytes, max_rows: int) -> Inference:
    if len(text) > max_rows and count_brackets(text) > max_rows + 256:
        raise too_many(max_rows, "has more rows, or more nesting,")
    try:
        try:
            return _decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Clients write a missing reading as NaN, which is not JSON.
            request = msgspec.convert(json.loads(text), Inference)
            orjson.dumps(request.id)
            return request
    except msgspec.ValidationError as error:
        what, _, place = str(error).rpartition(" - at ")
        if what.startswith("Invalid enum"):  # It would quote the body.
            what = "The input is features, in FP32 or FP64, and the outputs predictions and quality"
        raise _invalid(f"{what}: see {place}" if what else place) from None
    except json.JSONDecodeError as error:
        raise _invalid(f"The body is not JSON: {error.msg} at byte {error.pos}") from None
    except (ValueError, TypeError, RecursionError):
        raise _invalid("The body is not UTF-8 JSON, or is nested too deeply") from None


def _values(tensor: _Input, binary: memoryview) -> NDArray[np.float64]:
    (rows, width), size = tensor.shape, tensor.parameters.binary_data_size
    if (tensor.data is None) == (size is None):
        raise _invalid("features needs either data or parameters.binary_data_size")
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


def encode_inference(
    model: ServedModel, request: Inference, answers: InferenceResult
) -> tuple[bytes, dict[str, str] | None]:
    """The body and, if it has binary tensors, its header."""
    predictions, _ = model.correct(answers.predictions, request.parameters.asset)
    tensors: dict[str, tuple[str, NDArray[Any]]] = {
        "predictions": ("FP32", predictions),
        "quality": ("UINT8", answers.quality),
    }
    outputs, binary = [], []
    for name, as_binary in request.wanted().items():
        datatype, values = tensors[name]
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
        if as_binary:
            binary.append(values.tobytes())
            output["parameters"] = {"binary_data_size": values.nbytes}
        else:
            output["data"] = values.ravel()
        outputs.append(output)
    content = {"model_name": model.name, "model_version": model.version, "outputs": outputs}
    if request.id is not None:
        content["id"] = request.id
    text = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"".join([text, *binary]), {HEADER: str(len(text))} if binary else None


def _invalid(message: str) -> InvalidError:
    return InvalidError((), "value_error", message)
