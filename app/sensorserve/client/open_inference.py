"""Encodes readings as binary tensors of the Open Inference Protocol, and decodes the response."""

from collections.abc import Sequence
from typing import Any

import httpx
import numpy as np
import orjson
from numpy.typing import NDArray

from sensorserve.client.batch import Part
from sensorserve.client.calls import Body, parsing
from sensorserve.inference.result import InferenceResult

MAX_JSON_BYTES = 1000  # The JSON before the tensors is always shorter.
_JSON_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {"FP32": "<f4", "FP64": "<f8", "INT64": "<i8", "UINT8": "u1"}


def encode(
    part: Part, outputs: Sequence[str], asset: str | None, check_sensors: bool, frozen: bool = True
) -> Body:
    """Returns the body of a request for these outputs. `asset` is for a part that names none."""
    runs, assets = part
    arrays: dict[str, tuple[str, NDArray[Any]]] = {}
    # For the sensor checks, even an empty history says that the rows are consecutive.
    if len(runs.history) or check_sensors or len(runs) > 1:
        arrays["history"] = "FP64", runs.history
    arrays["features"] = "FP64", runs.readings
    if len(runs) > 1:
        arrays["lengths"] = "INT64", runs.lengths
    tensors = [
        (name, datatype, array.shape, np.ascontiguousarray(array, _DTYPES[datatype]).ravel().data)
        for name, (datatype, array) in arrays.items()
    ]
    if assets is not None and len(runs) > 1:
        names = [(name or "").encode() for name in assets]
        data = b"".join([len(name).to_bytes(4, "little") + name for name in names])
        tensors.append(("asset", "BYTES", (len(names),), memoryview(data)))
    elif assets is not None:
        (asset,) = assets
    inputs = [
        {
            "name": name,
            "datatype": datatype,
            "shape": shape,
            "parameters": {"binary_data_size": data.nbytes},
        }
        for name, datatype, shape, data in tensors
    ]
    parameters = {"asset": asset, "check_sensors": check_sensors}
    parameters |= {} if frozen else {"check_frozen": False}
    parameters |= {"binary_data_output": True, "category_indices": True}
    wanted = [{"name": name} for name in outputs]
    text = orjson.dumps({"inputs": inputs, "outputs": wanted, "parameters": parameters})
    headers = {_JSON_LENGTH: str(len(text)), "Content-Type": "application/octet-stream"}
    return headers, b"".join([text, *(data for *_, data in tensors)])


def decode(response: httpx.Response) -> InferenceResult:
    """Returns the result in a response. Its arrays are views of the response's bytes."""
    with parsing(response):
        content, start, tensors = response.content, int(response.headers[_JSON_LENGTH]), {}
        for output in (document := orjson.loads(content[:start]))["outputs"]:
            end = start + output["parameters"]["binary_data_size"]
            values = np.frombuffer(memoryview(content)[start:end], _DTYPES[output["datatype"]])
            tensors[output["name"]], start = values.reshape(output["shape"]), end
        result = InferenceResult(tensors["predictions"], tensors["quality"], None)
        result.lower, result.upper = tensors.get("lower"), tensors.get("upper")
        result.note = document.get("parameters", {}).get("note")
        if (flags := tensors.get("flags")) is not None and flags.any():
            result.set_flags(flags)
        return result
