"""Runs a compiled network on NumPy arrays, on the CPU or on a GPU."""

import copy
import re
import threading
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.model.compile import as_packed_mlp, compile_for_inference, compile_graph
from sensorserve.model.regressor import SensorRegressor

Array = NDArray[np.float32]

_NO_MEMORY = re.compile("std::bad_alloc|can't allocate memory|out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an allocation failed. The stable ABI reports that as a bare RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


class CpuRunner:
    def __init__(self, network: SensorRegressor) -> None:
        graph = compile_graph(network)
        self._run: Callable[[Tensor], Tensor] = graph.forward
        self.packed_mlp = as_packed_mlp(graph)

    def __call__(self, x: Array) -> Array:
        return self._run(torch.from_numpy(x)).numpy()


class _Lane:
    """A stream with its own pinned buffers, which runs one part of a batch at a time."""

    def __init__(self, device: str, values: int) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream, self._done = self._module.Stream(), self._module.Event()
        self._input, self._output = torch.empty(2, values, pin_memory=device == "cuda")
        self._pending: tuple[Tensor, Array] | None = None

    def start(self, run: Callable[[Tensor], Tensor], x: Array, y: Array) -> None:
        host_x = self._input[: x.size].view(x.shape)
        host_y = self._output[: y.size].view(y.shape)
        host_x.numpy()[:] = x
        with self._module.stream(self._stream):
            host_y.copy_(run(host_x.to(self._device, non_blocking=True)), non_blocking=True)
            self._done.record(self._stream)
        self._pending = host_y, y

    def finish(self) -> None:
        if self._pending is not None:
            (host_y, y), self._pending = self._pending, None
            self._done.synchronize()
            y[:] = host_y.numpy()


class CudaRunner:
    """Runs a batch in parts on two streams, so that one part's copies overlap another's kernel.

    Each thread has its own pair, which all models share, so two batches overlap in the same way.
    """

    PART_VALUES = 1 << 18
    _local = threading.local()

    def __init__(self, network: SensorRegressor, device: str = "cuda") -> None:
        self._device, self._outputs = device, network.output.out_features
        widest = max(network.input.in_features, self._outputs)
        self._values = max(self.PART_VALUES, widest)
        self._rows = self._values // widest
        self._run = compile_for_inference(copy.deepcopy(network).to(device))
        torch.get_device_module(device).synchronize()  # The lanes will not wait for the weights.

    def __call__(self, x: Array) -> Array:
        kept, key = vars(self._local), f"{self._device} {self._values}"
        if key not in kept:
            kept[key] = [_Lane(self._device, self._values) for _ in range(2)]
        lanes, y = kept[key], np.empty((len(x), self._outputs), np.float32)
        try:
            for i, first in enumerate(range(0, len(x), self._rows)):
                part = slice(first, first + self._rows)
                lanes[i % 2].finish()
                lanes[i % 2].start(self._run, x[part], y[part])
        finally:
            for lane in lanes:
                lane.finish()
        return y
