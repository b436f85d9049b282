"""The Open Inference Protocol's request, and the way from its tensors to rows of readings."""

from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from sensorserve.codecs.prediction import Asset
from sensorserve.errors import InvalidError
from sensorserve.serving.request import check_row_count

Datatype = Literal[
    "FP16", "FP32", "FP64", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"
]
Readings = NDArray[np.float64]
_Size = Annotated[int, Meta(ge=0, le=2**62)]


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
) -> tuple[Readings, Readings | None]:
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


def _values(tensor: InferInput, binary: memoryview, rows: int, width: int) -> Readings:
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
