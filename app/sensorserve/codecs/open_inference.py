"""The Open Inference Protocol's bodies, in JSON or with binary tensors."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from sensorserve.codecs.codec import JSON_TYPE, LARGE_BYTES, Encoded, Headers
from sensorserve.codecs.json_parts import array_list, dump
from sensorserve.codecs.rows import count_brackets
from sensorserve.codecs.tensors import (
    NO_PARAMETERS,
    InferInput,
    InferParameters,
    InferRequest,
    WantedOutput,
    invalid,
    to_rows,
)
from sensorserve.model.result import InferenceResult
from sensorserve.serving.catalog import ServedModel
from sensorserve.serving.request import InferenceRequest, too_many_rows

_JSON_LENGTH = b"inference-header-content-length"
_USUAL, _BOUNDS = ("predictions", "quality"), ("lower", "upper")
_OWN = (*_USUAL, *_BOUNDS, "flags")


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
