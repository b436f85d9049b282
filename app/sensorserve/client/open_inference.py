"""Encodes readings as binary tensors of the Open Inference Protocol, and decodes the response."""

from collections.abc import Sequence

import httpx
import numpy as np
import orjson

from sensorserve.client.calls import Body, parsing
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.windows import Series

MAX_JSON_BYTES = 1000  # The JSON before the tensors is always shorter.
_JSON_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {"FP32": "<f4", "UINT8": "u1"}


def encode(series: Series, outputs: Sequence[str], asset: str | None, check_sensors: bool) -> Body:
    """Returns the body of a request for these outputs."""
    (history, readings), arrays = series, {}
    # For the sensor checks, even an empty history says that the rows are consecutive.
    if history is not None and (len(history) or check_sensors):
        arrays["history"] = np.ascontiguousarray(history, "<f8")
    arrays["features"] = np.ascontiguousarray(readings, "<f8")
    inputs = [
        {
            "name": name,
            "datatype": "FP64",
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in arrays.items()
    ]
    parameters = {"binary_data_output": True, "asset": asset, "check_sensors": check_sensors}
    wanted = [{"name": name} for name in outputs]
    text = orjson.dumps({"inputs": inputs, "outputs": wanted, "parameters": parameters})
    headers = {_JSON_LENGTH: str(len(text)), "Content-Type": "application/octet-stream"}
    return headers, b"".join([text, *(array.ravel().data for array in arrays.values())])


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
            result.input_flags, result.short = flags[:, :-1], flags[:, -1] > 0
        return result
