"""Predicts with a row program on the GPU, where the range checks and scaling then run too."""

import numpy as np
from numpy.typing import NDArray

from sensorserve.extension.device_code import DeviceProgram
from sensorserve.model.card import ModelCard
from sensorserve.model.predictor import Predictor
from sensorserve.model.result import MISSING, InferenceResult
from sensorserve.model.scaling import Scaling
from sensorserve.ops.program.steps import Program


class GpuPredictor(Predictor):
    """For a model without a window. `path` is the CUDA library."""

    def __init__(self, card: ModelCard, program: Program, scaling: Scaling, path: str) -> None:
        self.on_device = DeviceProgram(path, *program, *scaling.tables)
        super().__init__(card, self.on_device.run, scaling)

    def __call__(
        self, readings: NDArray[np.float64], history: NDArray[np.float64] | None = None
    ) -> InferenceResult:
        predictions, quality, flags = self.on_device.predict(readings)
        if not quality.any():
            return InferenceResult(predictions, quality, None)
        if (gaps := (flags == MISSING).any(axis=1)).any():  # Only the host can fill them.
            filled = self.step_by_step(readings[gaps])
            predictions[gaps], quality[gaps] = filled.predictions, filled.quality
        return InferenceResult(predictions, quality, flags if flags.any() else None)
