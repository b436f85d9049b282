"""Writes a model, with its scaling, as ONNX."""

import logging
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from sensorserve.common.arrays import Float64Array
from sensorserve.common.conditions import Condition
from sensorserve.common.missing import sentinel_values
from sensorserve.compiler.frontend.export import ignore_warnings
from sensorserve.errors import SensorserveError
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import MISSING
from sensorserve.inference.scaling import Scaling
from sensorserve.model.card import (
    FLOAT32_MAX,
    MAX_WHOLE,
    MAX_WHOLE_FLOAT32,
    ModelCard,
    find_input,
    means_and_scales,
)
from sensorserve.model.format.file import Model
from sensorserve.model.format.network import MAX_SAMPLES
from sensorserve.model.running import RunningCondition
from sensorserve.ops.plugins import plugin_of
from sensorserve.ops.trees.op import TREE_ENSEMBLE

_TOLERANCE = 1e-4
_MAX_TEST_VALUES = 2**22


def to_onnx(model: Model, served: Predictor) -> bytes:
    """Returns the ONNX file, once ONNX Runtime has given the served model's answers with it."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 (torch.onnx needs it)
    except ImportError:
        raise SensorserveError("ONNX export needs the extra: pip install '.[onnx]'") from None
    for call in model.network.reference.calls:
        if call.op is TREE_ENSEMBLE:
            raise SensorserveError(
                "The model has trees, which are not written as ONNX. Convert them from their own "
                "library, with onnxmltools or skl2onnx."
            )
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
    if card.running_when:  # Then some of them are of a running unit, whatever the samples are.
        low, high = np.array([(c.min, c.max) for c in card.inputs], float).T
        readings = np.fmin(np.fmax(readings, low), high)
    invalid = [(0, np.nan), (-1, np.inf)]
    for i, column in enumerate(card.inputs):
        invalid += [(i, sentinel) for sentinel in column.missing_values]
        if column.is_discrete:
            invalid += [(i, 0.5)]
            invalid += zip((i, i), np.add(column.valid_range or (0, 0), (-1, 1)), strict=True)
    for condition in map(Condition, card.running_when):
        limits = [x for _, sides in condition.comparisons for x in sides if isinstance(x, float)]
        tested = {find_input(name, card.inputs) or 0 for name in condition.columns}
        invalid += [(i, limit + step) for i in tested for limit in limits for step in (-1, 0, 1)]
    if card.window > card.network_window:
        return _test_windows(readings, invalid, card)
    spoilt = readings[np.zeros(len(invalid), int)]
    for row, (i, value) in zip(spoilt, invalid, strict=True):
        row[..., i] = value
    return np.concatenate([readings, spoilt]).astype(card.input_dtype)


def _test_windows(rows: Float64Array, invalid: list[tuple[int, float]], card: ModelCard) -> Any:
    """Returns windows of the rows to average, and ones with an invalid first or last reading."""
    if (most := _MAX_TEST_VALUES // (card.window * len(card.inputs))) < 4:
        raise SensorserveError(
            f"The model averages over {card.window:,} rows, which are too many for ONNX. Train it "
            "with a longer --every."
        )
    changes = [(step, i, value) for i, value in invalid for step in (0, -1)][: most - 2]
    count = min(most, len(rows) + len(changes))
    windows = rows[(np.arange(count)[:, None] + np.arange(card.window) % 3) % len(rows)]
    for window, (step, i, value) in zip(windows[::-1], changes, strict=False):
        window[step, i] = value
    return windows.astype(card.input_dtype)


def _compare(batches: list[Any], served: Predictor, readings: Float64Array) -> None:
    card, result = served.card, served.predict_windows(readings)
    expected = result.predictions
    if card.fill_missing and result.input_flags is not None:
        expected[(result.input_flags == MISSING).any(axis=1)] = np.nan
    if result.short is not None:
        expected[result.short] = np.nan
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

    So does one that follows a stop too closely to have a whole window.
    Such a row's readings never reach the network, in which they might be used as an index.
    """

    def __init__(self, model: Model, scaling: Scaling) -> None:
        super().__init__()
        self._card = card = model.card
        self._run, self._running = model.network.run_reference, RunningCondition.of(card)
        shared = [np.full(len(card.inputs), s) for s in sentinel_values(card.missing_values)]
        self._sentinels = [torch.tensor(row) for row in shared + card.own_sentinels]
        self._is_latest = torch.tensor([i in card.latest_only for i in range(len(card.inputs))])
        self._inputs, self._outputs = torch.tensor(scaling.inputs), torch.tensor(scaling.outputs)
        self._typical = (torch.tensor(scaling.centres) - self._inputs[0]) / self._inputs[1]
        self._is_category = torch.tensor([column.type == "category" for column in card.inputs])
        self._whole_inputs = torch.tensor(scaling.discrete)
        self._whole_outputs = torch.tensor([column.is_discrete for column in card.outputs])
        self._unused = torch.zeros(card.window, len(card.inputs), dtype=torch.bool)
        self._unused[:-1, card.latest_only] = True
        exact = MAX_WHOLE if card.output_dtype == "float64" else MAX_WHOLE_FLOAT32
        sizes = [exact if column.is_discrete else FLOAT32_MAX for column in card.outputs]
        ranges = [c.valid_range or (-s, s) for c, s in zip(card.outputs, sizes, strict=True)]
        self._output_ranges = torch.tensor(np.array(ranges, float).T)

    def forward(self, features: Tensor) -> Tensor:
        card, (mean, scale, _, _, floor, ceiling) = self._card, self._inputs.unbind()
        readings, missing = features.double(), features.isnan()
        for sentinels in self._sentinels:
            missing = missing | ((readings == sentinels) & ~self._is_category)
        stopped, usable = torch.zeros_like(missing[..., 0]), ~missing
        if self._running:
            marked = readings.masked_fill(missing, torch.nan)
            verdict = self._running.test_ranges(marked, marked, _in_float64)
            stopped, usable = verdict.fails, usable & verdict.holds[..., None]
        if card.window > card.network_window:
            counts = usable.double().sum(1)
            means = torch.where(usable, readings, 0).sum(1) / counts
            readings = torch.where(self._is_latest, readings[:, -1], means)
            missing = missing[:, -1] | ((2 * counts < card.window) & ~self._is_latest)
        invalid = missing | ~_is_valid(readings, floor, ceiling, self._whole_inputs)
        scaled = (readings - mean) / scale
        if not card.fill_missing:
            invalid = invalid & (~missing | self._whole_inputs)
            scaled = scaled.masked_fill(missing, torch.nan)
        scaled = torch.where(invalid, self._typical, scaled)
        if card.latest_only and not card.average:
            invalid = invalid & ~self._unused
        if not card.fill_missing:
            invalid = invalid | missing.all(-1, keepdim=True)
        y: Tensor = self._run(scaled.to(getattr(torch, card.input_dtype)))
        y = y.double() * self._outputs[1] + self._outputs[0]
        wrong = ~_is_valid(y, self._output_ranges[0], self._output_ranges[1], self._whole_outputs)
        is_bad = invalid.flatten(1).any(1, keepdim=True) | wrong.any(1, keepdim=True)
        is_bad = is_bad | stopped[..., None].flatten(1).any(1, keepdim=True)
        return y.to(getattr(torch, card.output_dtype)).masked_fill(is_bad, torch.nan)


def _in_float64(value: float) -> Tensor:
    """Returns a constant that keeps its digits. The exporter would round a number to float32."""
    return torch.tensor(value, dtype=torch.float64)


def _is_valid(values: Tensor, low: Tensor, high: Tensor, must_be_whole: Tensor) -> Tensor:
    return (values >= low) & (values <= high) & ((values == values.floor()) | ~must_be_whole)
