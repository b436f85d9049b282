"""Runs a compiled network on NumPy arrays, on the CPU or on a GPU."""

import copy
import threading

import numpy as np
import torch
from numpy.typing import NDArray

from sensorserve.model.compile import compile_for_inference
from sensorserve.model.regressor import SensorRegressor


class CpuRunner:
    def __init__(self, network: SensorRegressor) -> None:
        self._run = compile_for_inference(network)

    def __call__(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._run(torch.from_numpy(x)).numpy()


class CudaRunner:
    """Copies through pinned buffers, and keeps the copies and the kernel on one stream."""

    BUFFER_VALUES = 1 << 20  # A larger batch goes through in parts.

    def __init__(self, network: SensorRegressor, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._lock = threading.Lock()
        inputs, outputs = network.input.in_features, network.output.out_features
        rows = max(1, self.BUFFER_VALUES // max(inputs, outputs))
        with torch.cuda.stream(stream):
            self._run = compile_for_inference(copy.deepcopy(network).to(stream.device))
            self._input = torch.empty(rows, inputs, pin_memory=True)
            self._output = torch.empty(rows, outputs, pin_memory=True)

    def __call__(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        y = np.empty((len(x), self._output.shape[1]), dtype=np.float32)
        with self._lock, torch.cuda.stream(self._stream):
            for first in range(0, len(x), len(self._input)):
                part = x[first : first + len(self._input)]
                staged, landed = self._input[: len(part)], self._output[: len(part)]
                staged.numpy()[:] = part
                result = self._run(staged.to(self._stream.device, non_blocking=True))
                landed.copy_(result, non_blocking=True)
                self._stream.synchronize()
                y[first : first + len(part)] = landed.numpy()
        return y
