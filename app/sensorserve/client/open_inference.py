"""Writes readings as binary tensors of the Open Inference Protocol, and reads the answer."""

from collections.abc import Sequence

import httpx
import numpy as np
import orjson

from sensorserve.client.calls import Body, understood
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.windows import Series

JSON_BYTES = 1000  # More than the JSON before the tensors ever takes.
_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {"FP32": "<f4", "UINT8": "u1"}


def encode(series: Series, outputs: Sequence[str], asset: str | None, check_sensors: bool) -> Body:
    named = zip(("history", "features"), series, strict=True)
    # For the sensor checks, even an empty history says that the rows are consecutive.
    wanted = ((name, a) for name, a in named if a is not None and (len(a) or check_sensors))
    arrays = {name: np.ascontiguousarray(a, "<f8") for name, a in wanted}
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
    asked = [{"name": name} for name in outputs]
    text = orjson.dumps({"inputs": inputs, "outputs": asked, "parameters": parameters})
    headers = {_LENGTH: str(len(text)), "Content-Type": "application/octet-stream"}
    return headers, b"".join([text, *(array.ravel().data for array in arrays.values())])


def decode(response: httpx.Response) -> InferenceResult:
    with understood(response):
        content, start, found = response.content, int(response.headers[_LENGTH]), {}
        for output in (document := orjson.loads(content[:start]))["outputs"]:
            end = start + output["parameters"]["binary_data_size"]
            values = np.frombuffer(memoryview(content)[start:end], _DTYPES[output["datatype"]])
            found[output["name"]], start = values.reshape(output["shape"]), end
        result = InferenceResult(found["predictions"], found["quality"], None)
        result.lower, result.upper = found.get("lower"), found.get("upper")
        result.note = document.get("parameters", {}).get("note")
        if (flags := found.get("flags")) is not None and flags.any():
            result.input_flags, result.short = flags[:, :-1], flags[:, -1] > 0
        return result
