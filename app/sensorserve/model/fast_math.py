"""The runners that `--math fast` adds. Their bits may depend on the batch."""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph
from sensorserve.extension import cuda_graph
from sensorserve.model.predictor import Runner
from sensorserve.model.runner import Array, CudaRunner
from sensorserve.ops.activations import NO_ACTIVATION
from sensorserve.ops.program.op import run_unpacked
from sensorserve.ops.program.steps import Kind, Program, Step, read_steps, unpack

_WIDE = 128  # Up to here a layer fits one Triton tile, and from here cuBLAS has a chance.


def fast_runners(graph: Graph, program: Program) -> dict[str, Callable[[], Runner]]:
    """Returns a maker for each runner that suits the graph, which is this one program."""
    steps, makers = read_steps(program.steps), dict[str, Callable[[], Runner]]()
    if _is_mlp(steps) and all(max(step.inputs, step.width) <= _WIDE for step in steps):
        makers["triton"] = partial(TritonRunner, graph, program)
    if any(step.kind == Kind.LINEAR and step.width >= _WIDE for step in steps):
        makers["cuda-graph"] = partial(GraphRunner, program)
    return makers


def _is_mlp(steps: list[Step]) -> bool:
    """Returns whether they are a chain of linear layers, with one activation between them."""
    written = [(0, steps[0].inputs), *((step.target, step.width) for step in steps[:-1])]
    return (
        all(step.kind == Kind.LINEAR for step in steps)
        and [(step.source, step.inputs) for step in steps] == written
        and len({step.activation for step in steps[:-1]}) == 1
        and steps[-1].activation == NO_ACTIVATION
    )


class TritonRunner(CudaRunner):
    def __init__(self, graph: Graph, program: Program) -> None:
        from sensorserve.ops.triton.mlp import FusedMlp  # Triton is optional.

        self._mlp = FusedMlp(program)
        super().__init__(graph, program.constants.device.type)

    def _run(self, x: Tensor) -> Tensor:
        return self._mlp(x)


@cache
def _graph_stream(device: torch.device) -> Any:
    """PyTorch hands out 32 streams of each priority in turn. The lanes take theirs from the other
    priority, so that no recording can swallow a kernel that is serving.
    """
    return torch.get_device_module(device).Stream(priority=-1)


class GraphRunner:
    """Replays stock PyTorch's kernels in float32, recorded for a few batch sizes."""

    _ROWS = 64, 512, 4096
    _lock = threading.Lock()  # All graphs share one stream, and its cuBLAS workspace.

    @torch.inference_mode()
    def __init__(self, program: Program) -> None:
        unpacked = unpack(program.constants, program.steps)
        self._steps = [(step, [each.contiguous() for each in own]) for step, own in unpacked]
        self._x = program.constants.new_zeros(self._ROWS[-1], program.inputs)
        self._module = torch.get_device_module(self._x.device)
        self._stream, self._outputs = _graph_stream(self._x.device), program.outputs
        run = partial(run_unpacked, steps=self._steps, inputs=program.inputs)
        with self._lock:
            self._module.synchronize()
            self._graphs = {
                rows: cuda_graph.record(partial(run, self._x[:rows]), self._stream)
                for rows in self._ROWS
            }

    @torch.inference_mode()
    def __call__(self, x: Array) -> Array:
        y, most = np.empty((len(x), self._outputs), np.float32), self._ROWS[-1]
        with self._lock, self._module.stream(self._stream):
            for first in range(0, len(x), most):
                rows = min(most, len(x) - first)
                replay, result = self._graphs[min(n for n in self._ROWS if n >= rows)]
                self._x[:rows].copy_(torch.from_numpy(x[first : first + rows]))
                replay()
                torch.from_numpy(y[first : first + rows]).copy_(result[:rows])
        return y
