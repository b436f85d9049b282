"""Runs a plan on the GPU in one native call, on NumPy arrays. See csrc/cuda/batch.h."""

import ctypes
from functools import cache
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.common.arrays import Codes, Float32Array, Float64Array
from sensorserve.extension.bindings.host_code import c_function, c_struct, prepare_plan

DEVICE = "cuda"
_LANES, _LANE_BYTES = 2, 2 << 20
_BATCHES_AT_ONCE = 3  # Two are served while a new model is checked.


def lane_table(streams: list[int], host: Tensor, device: Tensor) -> Any:
    """Returns one batch's lanes as a C array.

    A lane is a stream with a staging buffer on each side: one row each of `host` and `device`.
    """
    lanes = zip(streams, host, device, strict=True)
    table = c_struct(*(n for s, h, d in lanes for n in (s, h.data_ptr(), d.data_ptr(), len(h))))
    table.points_into = host, device
    return table


@cache
def free_lanes() -> SimpleQueue[Any]:
    """Returns the lanes that no batch is using. All models share them."""
    free: SimpleQueue[Any] = SimpleQueue()
    cuda = torch.get_device_module(DEVICE)
    for _ in range(_BATCHES_AT_ONCE):
        host = torch.empty(_LANES, _LANE_BYTES, dtype=torch.uint8, pin_memory=True)
        streams = [cuda.Stream().cuda_stream for _ in range(_LANES)]
        free.put(lane_table(streams, host, torch.empty_like(host, device=DEVICE)))
    return free


class DevicePlan:
    """Runs one plan, whose `constants` are on the GPU. `tables` are as for ScalingKernels."""

    def __init__(
        self, path: str, constants: Tensor, code: list[int], *tables: Float64Array
    ) -> None:
        library = ctypes.CDLL(path)
        self._plan, _ = prepare_plan(library, (constants, code))
        self._run = c_function(library, "run_batch", ctypes.c_char_p, ctypes.c_void_p)
        on_device = [torch.from_numpy(np.array(t, float, order="C")).to(DEVICE) for t in tables]
        self._scaling = c_struct(*(n for t in on_device for n in (t.data_ptr(), len(t))))
        self.tensors = constants, *on_device  # The two structs point into them.
        (self._inputs, self._outputs), self._free = code[:2], free_lanes()
        torch.get_device_module(DEVICE).synchronize()  # The lanes will not wait for the copies.

    def run(self, x: Float32Array) -> Float32Array:
        """Runs the plan alone, on scaled inputs."""
        return self._call(0, np.ascontiguousarray(x, np.float32), 0, 0)

    def predict(self, readings: Float64Array) -> tuple[Float32Array, Codes, Codes]:
        """Returns predictions, quality and flags. A row with a missing reading has only flags."""
        quality, flags = np.empty(len(readings), np.uint8), np.empty(readings.shape, np.uint8)
        x, scaling = np.ascontiguousarray(readings, np.float64), ctypes.addressof(self._scaling)
        return self._call(scaling, x, quality.ctypes.data, flags.ctypes.data), quality, flags

    def _call(self, scaling: int, x: NDArray[Any], quality: int, flags: int) -> Float32Array:
        if x.shape[1:] != (self._inputs,):
            raise ValueError(f"expected an array of shape (rows, {self._inputs}), not {x.shape}")
        y, lanes = np.empty((len(x), self._outputs), np.float32), self._free.get()
        try:
            setup = ctypes.addressof(self._plan), scaling, ctypes.addressof(lanes)
            arrays = x.ctypes.data, y.ctypes.data, quality, flags
            problem = self._run(c_struct(*setup, len(x), *arrays))
        finally:
            self._free.put(lanes)
        if problem:
            raise RuntimeError(problem.decode())
        return y
