"""Writes a model, with its scaling, as ONNX."""

import logging
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from sensorserve.common.missing import sentinel_values
from sensorserve.compiler.frontend.export import ignore_warnings
from sensorserve.errors import SensorserveError
from sensorserve.inference.predictor import Predictor
from sensorserve.model.card import means_and_scales
from sensorserve.model.format.file import Model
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
    mean, scale = means_and_scales(model.card.inputs)
    samples = model.network.inputs.numpy()
    readings = (samples[np.arange(33) % len(samples)] * scale + mean).astype(np.float32)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with torch.no_grad(), ignore_warnings():
            program: Any = torch.onnx.export(
                _WithScaling(model).eval(),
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
        batches = [session.run(None, {"features": readings[:rows]})[0] for rows in (1, 2, 33)]
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split())[:400]
        raise SensorserveError(f"The model cannot be written as ONNX: {reason}") from error
    _compare(batches, served, readings.astype(float))
    return content


def _compare(batches: list[Any], served: Predictor, readings: Any) -> None:
    expected = served.predict_windows(readings).predictions
    size = np.nanmax(np.abs(expected), axis=0, initial=0)
    size = np.maximum(size, min(size.max(), 1))
    for answers in batches:
        wanted = expected[: len(answers)]
        if not ((np.abs(answers - wanted) <= _TOLERANCE * size) | np.isnan(wanted)).all():
            raise SensorserveError(
                "ONNX Runtime does not give this model's answers, so no file was written."
            )


class _WithScaling(nn.Module):
    """The network in engineering units. It fills no gaps: a row with one gives NaN."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._inputs = torch.tensor(np.array(means_and_scales(model.card.inputs)))
        self._outputs = torch.tensor(np.array(means_and_scales(model.card.outputs)))
        self._sentinels = sentinel_values(model.card.missing_values)
        self._run = model.network.run_reference

    def forward(self, features: Tensor) -> Tensor:
        readings, missing = features.double(), features.isnan()
        for sentinel in self._sentinels:
            missing = missing | (readings == torch.tensor(sentinel, dtype=torch.float64))
        scaled = ((readings - self._inputs[0]) / self._inputs[1]).float().masked_fill(missing, 0)
        y: Tensor = self._run(scaled).double() * self._outputs[1] + self._outputs[0]
        return y.float().masked_fill(missing.flatten(1).any(1, keepdim=True), torch.nan)
