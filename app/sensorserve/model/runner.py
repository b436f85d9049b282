"""Runs a compiled network on NumPy arrays, on the CPU or on a GPU."""

import threading
from collections.abc import Callable
from math import ceil, prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.compiler.compiled import Compiled
from sensorserve.compiler.graph import Graph
from sensorserve.errors import ModelError, is_out_of_memory

Array = NDArray[np.float32]

_VALUES_AT_ONCE = 1 << 19  # In the largest tensor between two calls, which then stays in the cache.


class _Runner:
    def __init__(self, graph: Graph, own_products: bool = False) -> None:
        self.compiled = Compiled(graph, own_products=own_products)
        (output,) = graph.outputs
        self._outputs: int = output.shape[1]
        self.part_rows = max(1, _VALUES_AT_ONCE // self.compiled.values_per_row)

    def _run(self, x: Tensor) -> Any:
        """Runs the graph. Unlike our kernels, PyTorch's and users' ops may refuse some values."""
        try:
            return self.compiled(x)
        except Exception as error:
            if self.compiled.program or is_out_of_memory(error):
                raise
            torch.get_device_module(x.device).synchronize()  # It raises if the device has failed.
            raise ModelError(str(error).partition("\n")[0][:200]) from error


class CpuRunner(_Runner):
    def __call__(self, x: Array) -> Array:
        if self.compiled.program or 0 < len(x) <= self.part_rows:
            return np.ascontiguousarray(self._run(torch.from_numpy(x)).numpy())
        y = np.empty((len(x), self._outputs), np.float32)
        for first in range(0, len(x), self.part_rows):
            y[first : first + self.part_rows] = self(x[first : first + self.part_rows])
        return y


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


class CudaRunner(_Runner):
    """Runs a batch in parts on two streams, so that one part's copies overlap another's kernel.

    Each thread has its own pair, which all models share, so two batches overlap in the same way.
    """

    PART_VALUES = 1 << 18
    _SPLIT_VALUES = 1 << 16  # A smaller batch copies in less time than a second part takes to send.
    _local = threading.local()

    def __init__(self, graph: Graph, device: str = "cuda", own_products: bool = False) -> None:
        # cuDNN's default, TF32, would fail the check of a convolution, an LSTM or a GRU.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        super().__init__(graph.to(device), own_products)
        widest = max(prod(size or 1 for size in graph.inputs[0].shape or ()), self._outputs)
        self._device, self._values = device, max(self.PART_VALUES, widest)
        self._rows = min(self._values // widest, 64 * self.part_rows)
        torch.get_device_module(device).synchronize()  # The lanes will not wait for the weights.

    def __call__(self, x: Array) -> Array:
        kept, key = vars(self._local), f"{self._device} {self._values}"
        if key not in kept:
            kept[key] = [_Lane(self._device, self._values) for _ in range(2)]
        lanes, y = kept[key], np.empty((len(x), self._outputs), np.float32)
        parts = 2 if x.size >= self._SPLIT_VALUES else 1
        rows = max(1, min(self._rows, ceil(len(x) / parts)))
        try:
            for i, first in enumerate(range(0, len(x), rows)):
                part = slice(first, first + rows)
                lanes[i % 2].finish()
                lanes[i % 2].start(self._run, x[part], y[part])
        finally:
            for lane in lanes:
                lane.finish()
        return y
