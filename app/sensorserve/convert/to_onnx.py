"""Writes a model, with its scaling, as ONNX."""

import logging
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from sensorserve.common.arrays import Float64Array
from sensorserve.common.missing import sentinel_values
from sensorserve.compiler.frontend.export import ignore_warnings
from sensorserve.errors import SensorserveError
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import MISSING
from sensorserve.inference.scaling import Scaling
from sensorserve.model.card import FLOAT32_MAX, MAX_WHOLE, MAX_WHOLE_FLOAT32, means_and_scales
from sensorserve.model.format.file import Model
from sensorserve.model.format.network import MAX_SAMPLES
from sensorserve.ops.plugins import plugin_of

_TOLERANCE = 1e-4


def to_onnx(model: Model, served: Predictor) -> bytes:
    """Returns the ONNX file, once ONNX Runtime has given the served model's answers with it."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 (torch.onnx needs it)
    except ImportError:
        raise SensorserveError("ONNX export needs the extra: pip install '.[onnx]'") from None
    for call in model.network.reference.calls:
        if (plugin := plugin_of(call.op)) and not plugin.is_one_call:
            raise SensorserveError(
                f"ONNX has no {call.op}. Its reference can stand in only if the function "
                f"registered as {plugin.info.name!r} does nothing but call it."
            )
    readings = _test_rows(model)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with torch.no_grad(), ignore_warnings():
            program: Any = torch.onnx.export(
                _WithScaling(model, served.scaling).eval(),
                (torch.from_numpy(readings),),
                input_names=["features"],
                output_names=["predictions"],
                dynamic_shapes=({0: "rows"},),
                dynamo=True,
                verbose=False,
            )
        program.model.metadata_props["sensorserve.card"] = msgspec.json.encode(model.card).decode()
        content: bytes = program.model_proto.SerializeToString()
        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        sizes = 1, 2, len(readings)
        batches = [session.run(None, {"features": readings[:rows]})[0] for rows in sizes]
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split())[:400]
        raise SensorserveError(f"The model cannot be written as ONNX: {reason}") from error
    _compare(batches, served, readings.astype(float))
    return content


def _test_rows(model: Model) -> Any:
    """Returns the stored samples in engineering units, and then rows with one invalid reading."""
    card, samples = model.card, model.network.inputs.numpy()
    mean, scale = means_and_scales(card.inputs)
    readings = samples[np.arange(MAX_SAMPLES) % len(samples)] * scale + mean
    invalid = [(0, np.nan), (-1, np.inf)]
    for i, column in enumerate(card.inputs):
        if column.is_discrete:
            low, high = column.holds or (0, len(column.labels or ()) - 1)
            invalid += [(i, 0.5), (i, low - 1), (i, high + 1)]
    spoilt = readings[np.zeros(len(invalid), int)]
    for row, (i, value) in zip(spoilt, invalid, strict=True):
        row[..., i] = value
    return np.concatenate([readings, spoilt]).astype(card.input_dtype)


def _compare(batches: list[Any], served: Predictor, readings: Float64Array) -> None:
    card, result = served.card, served.predict_windows(readings)
    expected = result.predictions
    if card.fill_missing and result.input_flags is not None:
        expected[(result.input_flags == MISSING).any(axis=1)] = np.nan
    if np.isnan(expected).all():
        raise SensorserveError(
            "Each of the model's sample rows is invalid, so none can be checked."
        )
    discrete = [column.is_discrete for column in card.outputs]
    size = np.where(discrete, 0, np.nanmax(np.abs(expected), axis=0))
    tolerance = np.where(discrete, 0, _TOLERANCE * np.maximum(size, min(size.max(), 1)))
    for answers in batches:
        if not np.isclose(answers, expected[: len(answers)], 0, tolerance, equal_nan=True).all():
            raise SensorserveError(
                "ONNX Runtime does not give this model's answers, so no file was written."
            )


class _WithScaling(nn.Module):
    """The network in engineering units. A row that the service would fill, or call bad, gives NaN.

    Such a row's readings never reach the network, in which they might be used as an index.
    """

    def __init__(self, model: Model, scaling: Scaling) -> None:
        super().__init__()
        self._card = card = model.card
        self._run, self._sentinels = (
            model.network.run_reference,
            sentinel_values(card.missing_values),
        )
        self._inputs, self._outputs = torch.tensor(scaling.inputs), torch.tensor(scaling.outputs)
        self._typical = (torch.tensor(scaling.centres) - self._inputs[0]) / self._inputs[1]
        self._is_category = torch.tensor([column.type == "category" for column in card.inputs])
        self._whole_inputs = torch.tensor(scaling.discrete)
        self._whole_outputs = torch.tensor([column.is_discrete for column in card.outputs])
        self._unused = torch.zeros(card.window, len(card.inputs), dtype=torch.bool)
        self._unused[:-1, card.latest_only] = True
        exact = MAX_WHOLE if card.output_dtype == "float64" else MAX_WHOLE_FLOAT32
        sizes = [exact if column.is_discrete else FLOAT32_MAX for column in card.outputs]
        ranges = [
            (0, len(column.labels) - 1) if column.labels else (-size, size)
            for column, size in zip(card.outputs, sizes, strict=True)
        ]
        self._output_ranges = torch.tensor(np.array(ranges, float).T)

    def forward(self, features: Tensor) -> Tensor:
        card, (mean, scale, _, _, floor, ceiling) = self._card, self._inputs.unbind()
        readings, missing = features.double(), features.isnan()
        for sentinel in self._sentinels:
            is_sentinel = readings == torch.tensor(sentinel, dtype=torch.float64)
            missing = missing | (is_sentinel & ~self._is_category)
        invalid = missing | ~_is_valid(readings, floor, ceiling, self._whole_inputs)
        scaled = (readings - mean) / scale
        if not card.fill_missing:
            invalid = invalid & (~missing | self._whole_inputs)
            scaled = scaled.masked_fill(missing, torch.nan)
        scaled = torch.where(invalid, self._typical, scaled)
        if card.latest_only:
            invalid = invalid & ~self._unused
        if not card.fill_missing:
            invalid = invalid | missing.all(-1, keepdim=True)
        y: Tensor = self._run(scaled.to(getattr(torch, card.input_dtype)))
        y = y.double() * self._outputs[1] + self._outputs[0]
        wrong = ~_is_valid(y, self._output_ranges[0], self._output_ranges[1], self._whole_outputs)
        is_bad = invalid.flatten(1).any(1, keepdim=True) | wrong.any(1, keepdim=True)
        return y.to(getattr(torch, card.output_dtype)).masked_fill(is_bad, torch.nan)


def _is_valid(values: Tensor, low: Tensor, high: Tensor, must_be_whole: Tensor) -> Tensor:
    return (values >= low) & (values <= high) & ((values == values.floor()) | ~must_be_whole)
