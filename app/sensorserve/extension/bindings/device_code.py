"""Runs a plan on the GPU in one native call, on NumPy arrays. See csrc/cuda/batch.h."""

import ctypes
from functools import cache
from itertools import chain
from math import prod
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.common.arrays import Codes, Float32Array, Float64Array
from sensorserve.extension.bindings.host_code import Code, c_function, c_struct, prepare_plan

DEVICE = "cuda"
_LANES, _LANE_BYTES = 2, 2 << 20
_BATCHES_AT_ONCE = 3  # Two are served while a new model is checked.


class Lanes:
    """Holds one batch's lanes, whose C array is `table`.

    A lane is a stream with a staging buffer on each side: one row each of `host` and `device`.
    It also has a row of `workspace`, which grows to the most that a plan has needed.
    """

    def __init__(self, streams: list[int], host: Tensor, device: Tensor) -> None:
        self._streams, self._host, self.device = streams, host, device
        self._workspace_bytes = -1
        self.reserve(0)

    def reserve(self, workspace_bytes: int) -> None:
        """Makes each lane's workspace at least this large. The lanes must be idle."""
        if workspace_bytes <= self._workspace_bytes:
            return
        self.workspace = self.device.new_empty(len(self._streams), workspace_bytes)
        lanes = zip(self._streams, self._host, self.device, self.workspace, strict=True)
        fields = [(s, h.data_ptr(), d.data_ptr(), len(h), w.data_ptr()) for s, h, d, w in lanes]
        self.table, self._workspace_bytes = c_struct(*chain(*fields)), workspace_bytes
        torch.get_device_module(DEVICE).synchronize()  # The memory's last user may be at work.


@cache
def free_lanes() -> SimpleQueue[Lanes]:
    """Returns the lanes that no batch is using. All models share them."""
    free: SimpleQueue[Lanes] = SimpleQueue()
    cuda = torch.get_device_module(DEVICE)
    for _ in range(_BATCHES_AT_ONCE):
        host = torch.empty(_LANES, _LANE_BYTES, dtype=torch.uint8, pin_memory=True)
        streams = [cuda.Stream().cuda_stream for _ in range(_LANES)]
        free.put(Lanes(streams, host, torch.empty_like(host, device=DEVICE)))
    return free


def fits(plan: Code) -> bool:
    """Returns whether a lane's buffer holds one row of a plan, with its readings and flags."""
    inputs, outputs = plan[1][:2]
    return 13 * inputs + 4 * outputs < _LANE_BYTES


class DevicePlan:
    """Runs one plan, whose `constants` are on the GPU. It must fit a lane.

    Only `predict` needs the `tables`, which are as for ScalingKernels.
    """

    def __init__(
        self, path: str, constants: Tensor, code: list[int], *tables: Float64Array
    ) -> None:
        library = ctypes.CDLL(path)
        self._plan, _ = prepare_plan(library, (constants, code))
        self._run = c_function(library, "run_batch", ctypes.c_char_p, ctypes.c_void_p)
        measure = c_function(library, "lane_workspace", ctypes.c_int64, ctypes.c_void_p)
        self._workspace_bytes = measure(self._plan)
        if self._workspace_bytes < 0:
            raise RuntimeError("the plan cannot run on this GPU")
        words = torch.tensor(code, dtype=torch.int32, device=DEVICE)
        self._setup = ctypes.addressof(self._plan), words.data_ptr()
        on_device = [torch.from_numpy(np.array(t, float, order="C")).to(DEVICE) for t in tables]
        self._scaling = c_struct(*(n for t in on_device for n in (t.data_ptr(), len(t))))
        self.tensors = constants, words, *on_device  # The structs point into them.
        (self._inputs, self._outputs), self._free = code[:2], free_lanes()
        torch.get_device_module(DEVICE).synchronize()  # The lanes will not wait for the copies.

    def run(self, x: Float32Array) -> Float32Array:
        """Runs the plan alone, on scaled rows or windows."""
        rows = np.ascontiguousarray(x, np.float32).reshape(len(x), prod(x.shape[1:]))
        return self._call(0, rows, 0, 0)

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
            lanes.reserve(self._workspace_bytes)
            setup = *self._setup, scaling, ctypes.addressof(lanes.table)
            arrays = x.ctypes.data, y.ctypes.data, quality, flags
            problem = self._run(c_struct(*setup, len(x), *arrays))
        finally:
            self._free.put(lanes)
        if problem:
            raise RuntimeError(problem.decode())
        return y
