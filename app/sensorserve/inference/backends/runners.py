"""Runs a compiled network on NumPy arrays, on the CPU or on a GPU.

`--math fast` adds the Triton and CUDA graph runners, whose bits may depend on the batch.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from math import ceil, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sensorserve.common.arrays import Float32Array
from sensorserve.compiler.graph import Graph
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.errors import ModelError, is_out_of_memory
from sensorserve.extension.bindings import cuda_graph
from sensorserve.extension.tf32 import has_tf32, turn_tf32_off
from sensorserve.inference.predictor import Runner
from sensorserve.ops.activations import NO_ACTIVATION
from sensorserve.ops.plan.reference import Reference
from sensorserve.ops.plan.steps import Plan, StepKind, is_row_program

_VALUES_AT_ONCE = 1 << 19  # In the largest tensor between two calls, which then stays in the cache.

_WIDE = 128  # Up to here a layer fits one Triton tile, and from here cuBLAS has a chance.


class _Runner:
    def __init__(self, graph: Graph, **lowering: bool) -> None:
        self.compiled = Compiled(graph, None, **lowering)
        (output,) = graph.outputs
        self._outputs: int = output.shape[1]
        self._dtype: Any = np.float64 if output.dtype == torch.float64 else np.float32
        self.part_rows = max(1, _VALUES_AT_ONCE // self.compiled.values_per_row)

    def _run(self, x: Tensor) -> Any:
        """Runs the graph. Unlike our kernels, PyTorch's and users' ops may refuse some values."""
        try:
            return self.compiled(x)
        except Exception as error:
            if self.compiled.plan or is_out_of_memory(error):
                raise
            torch.get_device_module(x.device).synchronize()  # It raises if the device has failed.
            raise ModelError(str(error).partition("\n")[0][:200]) from error


class CpuRunner(_Runner):
    """Runs a graph on the CPU, in parts that fit the cache."""

    def __call__(self, x: Float32Array) -> Float32Array:
        """Returns the network's outputs for scaled inputs."""
        if self.compiled.plan or 0 < len(x) <= self.part_rows:
            return np.ascontiguousarray(self._run(torch.from_numpy(x)).numpy())
        y: Float32Array = np.empty((len(x), self._outputs), self._dtype)
        for first in range(0, len(x), self.part_rows):
            y[first : first + self.part_rows] = self(x[first : first + self.part_rows])
        return y


def _buffer_like(array: Float32Array, floats: Tensor) -> Tensor:
    """Returns the start of a float32 buffer, in the array's shape and dtype."""
    dtype = torch.float64 if array.itemsize == 8 else torch.float32
    return floats[: array.nbytes // 4].view(dtype).view(array.shape)


class _Lane:
    """A stream with its own pinned buffers, which runs one part of a batch at a time."""

    def __init__(self, device: str, values: int) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream, self._done = self._module.Stream(), self._module.Event()
        self._input, self._output = torch.empty(2, values, pin_memory=device == "cuda")
        self._pending: tuple[Tensor, Float32Array] | None = None

    def start(self, run: Callable[[Tensor], Tensor], x: Float32Array, y: Float32Array) -> None:
        host_x, host_y = _buffer_like(x, self._input), _buffer_like(y, self._output)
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

    def __init__(self, graph: Graph, device: str = "cuda", **lowering: bool) -> None:
        turn_tf32_off()
        super().__init__(graph.to(device), **lowering)
        widest = max(prod(size or 1 for size in graph.inputs[0].shape or ()), self._outputs)
        if torch.float64 in (graph.inputs[0].dtype, graph.outputs[0].dtype):
            widest *= 2  # The buffers are counted in float32 values.
        self._device, self._values = device, max(self.PART_VALUES, widest)
        self._rows = min(self._values // widest, 64 * self.part_rows)
        torch.get_device_module(device).synchronize()  # The lanes will not wait for the weights.

    def __call__(self, x: Float32Array) -> Float32Array:
        """Returns the network's outputs for scaled inputs, both in the host's memory."""
        lanes_by_size, key = vars(self._local), f"{self._device} {self._values}"
        if key not in lanes_by_size:
            lanes_by_size[key] = [_Lane(self._device, self._values) for _ in range(2)]
        lanes = lanes_by_size[key]
        y: Float32Array = np.empty((len(x), self._outputs), self._dtype)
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


def fast_runners(graph: Graph, plan: Plan) -> dict[str, Callable[[], Runner]]:
    """Returns a constructor for each fast-math runner that suits this one-plan graph."""
    steps, makers = plan.steps, dict[str, Callable[[], Runner]]()
    linear = [
        (step.size, step.operands[0].length) for step in steps if step.kind == StepKind.LINEAR
    ]
    # Without TF32, Triton keeps whole operands in shared memory, and a T4's is too small.
    if _is_mlp(plan) and max(map(max, linear)) <= _WIDE and has_tf32(plan.constants.device):
        makers["triton"] = partial(TritonRunner, graph, plan)
    if is_row_program(steps) and any(width >= _WIDE for _, width in linear):
        makers["cuda-graph"] = partial(GraphRunner, plan)
    return makers


def _is_mlp(plan: Plan) -> bool:
    """Returns whether it is a chain of linear layers, with one activation between them."""
    steps = plan.steps
    if not is_row_program(steps) or any(step.kind != StepKind.LINEAR for step in steps):
        return False
    operands = [[(x.length, *x.addresses) for x in step.operands] for step in steps]
    written = [(plan.inputs, 0), *(y for y, *_ in operands)]
    return (
        [read for _, _, *read in operands] == [[(0,), y] for y in written[:-1]]
        and written[-1] == (plan.outputs, plan.inputs)
        and len({step.function for step in steps[:-1]}) == 1
        and steps[-1].function == NO_ACTIVATION
    )


class TritonRunner(CudaRunner):
    """Runs a plain MLP as one Triton kernel."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        from sensorserve.ops.triton.mlp import FusedMlp  # Triton is optional.

        self._mlp = FusedMlp(plan)
        super().__init__(graph, plan.constants.device.type)

    def _run(self, x: Tensor) -> Tensor:
        return self._mlp(x)


@cache
def _graph_stream(device: torch.device) -> Any:
    """Returns the stream on which CUDA graphs are recorded.

    PyTorch reuses 32 streams of each priority. The lanes take theirs from the other priority, so
    that no recording captures a kernel that is serving.
    """
    return torch.get_device_module(device).Stream(priority=-1)


class GraphRunner:
    """Replays stock PyTorch's kernels in float32, recorded for a few batch sizes."""

    _ROWS = 64, 512, 4096
    _lock = threading.Lock()  # All graphs share one stream, and its cuBLAS workspace.

    @torch.inference_mode()
    def __init__(self, plan: Plan) -> None:
        self._x = plan.constants.new_zeros(self._ROWS[-1], plan.inputs)
        self._module = torch.get_device_module(self._x.device)
        self._stream, self._outputs = _graph_stream(self._x.device), plan.outputs
        # The call before the first recording unpacks the weights, and this keeps them alive.
        run = self._run = partial(Reference(plan.code), constants=plan.constants, kept={})
        with self._lock:
            self._module.synchronize()
            self._graphs = {
                rows: cuda_graph.capture(partial(run, self._x[:rows]), self._stream)
                for rows in self._ROWS
            }

    @torch.inference_mode()
    def __call__(self, x: Float32Array) -> Float32Array:
        """Returns the network's outputs, from the smallest recording that each part fits."""
        y, most = np.empty((len(x), self._outputs), np.float32), self._ROWS[-1]
        with self._lock, self._module.stream(self._stream):
            for first in range(0, len(x), most):
                rows = min(most, len(x) - first)
                replay, result = self._graphs[min(n for n in self._ROWS if n >= rows)]
                self._x[:rows].copy_(torch.from_numpy(x[first : first + rows]))
                replay()
                torch.from_numpy(y[first : first + rows]).copy_(result[:rows])
        return y
