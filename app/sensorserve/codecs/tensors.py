"""The messages of the Open Inference Protocol, and the types of its tensors."""

from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from sensorserve.codecs.json_rows import Reading
from sensorserve.codecs.predict_json import Asset
from sensorserve.errors import InvalidError

_Datatype = Literal[
    "FP16", "FP32", "FP64", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16",
    "UINT32", "UINT64", "BOOL", "BYTES",
]  # fmt: skip
_Size = Annotated[int, Meta(ge=0, le=2**62)]

_MISPLACED = "check_sensors, asset, intervals and the like belong in the request's own parameters"
_INDICES = "Numbers for categories are indices into this version's labels"
_INPUT = "features, one of the model's inputs or tensors, history, lengths or asset"
_OUTPUT = "predictions, quality, lower, upper, flags, or one of the model's outputs or tensors"


class InferParameters(Struct, frozen=True):
    """The options of a request, or of one of its tensors."""

    timeout: Annotated[_Size | None, Meta(description="Microseconds; 0 is no limit")] = None
    asset: Asset = None
    intervals: Annotated[bool | None, Meta(description="Adds lower and upper")] = None
    check_sensors: Annotated[bool | None, Meta(description="Adds the sensor flags, 4 to 6")] = None
    check_frozen: Annotated[bool | None, Meta(description="false leaves out flag 4")] = None
    explain: Annotated[bool | None, Meta(description="Not supported")] = None
    category_indices: Annotated[bool | None, Meta(description=_INDICES)] = None
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    shared_memory_region: Annotated[str | None, Meta(description="Not supported")] = None
    classification: Annotated[int | None, Meta(description="Not supported")] = None
    sequence_id: Annotated[int | str | None, Meta(description="Not supported")] = None
    sequence_start: Annotated[bool | None, Meta(description="Not supported")] = None
    sequence_end: Annotated[bool | None, Meta(description="Not supported")] = None

    def __post_init__(self) -> None:
        if self.sequence_id or self.sequence_start or self.sequence_end:
            raise ValueError(
                "the service keeps no sequences. Send the earlier rows as history, or in windows"
            )
        if self.shared_memory_region is not None or self.classification:
            raise ValueError("shared memory and classification are not supported")
        if self.explain:
            raise ValueError("explain is only offered by the JSON routes")


class InferInput(Struct):
    """An input tensor. Its values are in `data`, or in binary after the JSON."""

    name: Annotated[str, Meta(description=_INPUT)]
    datatype: _Datatype
    shape: Annotated[list[_Size], Meta(min_length=1, max_length=3, description="Rows come first")]
    data: list[Reading | list[Reading | list[Reading]]] | None = None
    parameters: InferParameters | None = None


class RequestedOutput(Struct):
    """An output tensor to return."""

    name: Annotated[str, Meta(description=_OUTPUT)]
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
    category_indices: Annotated[Any, Meta(description="Refused: it belongs in parameters")] = None

    def __post_init__(self) -> None:
        """Refuses sensorserve's own options in places where they would be ignored."""
        if self.history is not None:
            raise ValueError("history belongs in inputs, as a second tensor")
        tensors: list[InferInput | RequestedOutput] = [*self.inputs, *(self.outputs or ())]
        places: list[Any] = [tensor.parameters for tensor in tensors if tensor.parameters]
        for place in (self, *places):
            if place.asset or place.intervals or place.check_sensors or place.category_indices:
                raise ValueError(_MISPLACED)


NO_PARAMETERS = InferParameters()


@cache
def numpy_dtype(datatype: str) -> np.dtype[Any]:
    """Returns how a binary tensor of any datatype but BYTES holds its values."""
    return np.dtype(datatype.lower().replace("fp", "float")).newbyteorder("<")


def datatype_of(dtype: str) -> str:
    """Returns the protocol's name for a NumPy or torch type, such as FP32 for float32."""
    return dtype.replace("float", "fp").upper()


def invalid(message: str) -> InvalidError:
    """Returns the error for a request that breaks the protocol, or does not fit the model."""
    return InvalidError((), "value_error", message)
