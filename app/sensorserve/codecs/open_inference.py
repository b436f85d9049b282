"""The Open Inference Protocol's requests and responses, in JSON or with binary tensors."""

import json
from dataclasses import dataclass
from typing import Any, get_args

import msgspec
import numpy as np
import orjson

from sensorserve.codecs.codec import JSON_TYPE, LARGE_BYTES, Encoded, Headers
from sensorserve.codecs.json_parts import array_list, dump
from sensorserve.codecs.json_rows import count_brackets
from sensorserve.codecs.tensor_inputs import read_inputs
from sensorserve.codecs.tensor_outputs import BOUNDS, as_binary, output_values, requested_outputs
from sensorserve.codecs.tensors import (
    NO_PARAMETERS,
    InferInput,
    InferParameters,
    InferRequest,
    datatype_of,
    invalid,
)
from sensorserve.inference.request import InferenceRequest, too_many_rows
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import TensorType

_JSON_LENGTH = b"inference-header-content-length"
_DATATYPES = {np.dtype(t): datatype_of(t) for t in get_args(TensorType)}
_NO_ROWS = np.empty((0, 0))
_decode = msgspec.json.Decoder(InferRequest).decode


@dataclass(slots=True, kw_only=True)
class _TensorRequest(InferenceRequest):
    id: str | None
    outputs: dict[str, bool]  # For each requested output, whether to send it as binary.


class OpenInferenceCodec:
    """Decodes the requests of the /v2 infer routes, and encodes their responses."""

    def is_slow_to_decode(self, body: bytes, headers: Headers) -> bool:
        """Returns whether the body is too long for the event loop. Binary numbers are quicker."""
        mostly_binary = 0 < len(headers.get(_JSON_LENGTH, b"")) <= 4 and b"BYTES" not in body[:9999]
        return len(body) > LARGE_BYTES * (4 if mostly_binary else 1)

    def decode(
        self, body: bytes, headers: Headers, model: ServedModel, max_rows: int
    ) -> _TensorRequest:
        """Parses a request: JSON, JSON followed by binary tensors, or one raw FP32 tensor."""
        width, header = len(model.card.inputs), headers.get(_JSON_LENGTH, b"%d" % len(body))
        if not (header.isdigit() and len(header) < 19 and (length := int(header)) <= len(body)):
            raise invalid("Inference-Header-Content-Length must be a length within the body")
        if length == 0 and _JSON_LENGTH in headers:  # The body is one raw tensor.
            binary = InferParameters(binary_data_size=len(body), binary_data_output=True)
            raw = InferInput("features", "FP32", [len(body) // (4 * width), width], None, binary)
            fields = InferRequest([raw], parameters=binary)
        else:
            fields = _parse_json(body[:length], model, max_rows)
        options = fields.parameters or NO_PARAMETERS
        outputs = requested_outputs(fields.outputs or [], options, model.card)
        request = _TensorRequest(
            _NO_ROWS,
            intervals=not outputs.keys().isdisjoint(BOUNDS),
            asset=options.asset,
            check_sensors=bool(options.check_sensors),
            check_frozen=options.check_frozen is not False,
            timeout_seconds=(options.timeout or 0) / 1e6 or None,
            id=fields.id,
            outputs=outputs,
        )
        read_inputs(
            request, fields.inputs, memoryview(body)[length:], model.card, options, max_rows
        )
        return request

    def encode(
        self, model: ServedModel, request: _TensorRequest, result: InferenceResult
    ) -> Encoded:
        """Encodes the requested outputs, each in the JSON or as a binary tensor after it."""
        outputs, binary = [], []
        for name, values in output_values(model.card, result, [*request.outputs]).items():
            datatype = _DATATYPES.get(values.dtype, "BYTES")
            output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
            if request.outputs.get(name):
                binary.append(as_binary(values))
                output["parameters"] = {"binary_data_size": len(binary[-1])}
            elif datatype == "BYTES":
                output["data"] = values.ravel().tolist()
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
            for view in (memoryview(text), *binary)
            for first in range(0, len(view), LARGE_BYTES)
        )
        return headers, parts


def _parse_json(text: bytes, model: ServedModel, max_rows: int) -> InferRequest:
    width = len(model.card.inputs)
    spare = 16 * (width + len(model.card.outputs))  # For the fields of a tensor for each column.
    tensors = max(1, len(model.card.input_tensors))
    if len(text) > max_rows and (
        count_brackets(text) > 2 * max_rows * tensors + 256 + spare
        or text.count(b",") > max_rows * (width + 3) + 2048 + spare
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
            what = "A datatype must be BOOL, BYTES, FP of 16 to 64 bits, or INT or UINT of 8 to 64"
        raise invalid(f"{what}: see {place}" if what else place) from None
    except json.JSONDecodeError as error:
        raise invalid(f"The body is not JSON: {error.msg} at byte {error.pos}") from None
    except (ValueError, TypeError, RecursionError):
        raise invalid("The body is not UTF-8 JSON, or is nested too deeply") from None
