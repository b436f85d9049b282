"""Compiles a module once, and calls the compiled graph directly.

The callable that `torch.compile` returns checks its guards on every call, which costs many times
the kernel at one row.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sensorserve.compiler.frontend import export
from sensorserve.compiler.frontend.faithful import check_faithful
from sensorserve.compiler.graph import Graph
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.model.regressor import SensorRegressor


def compile_for_inference(
    module: nn.Module, example: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    """Returns a function that gives the module's result for any number of rows like `example`'s.

    A SensorRegressor needs no example. It works on a snapshot of the module in evaluation mode, on
    its device and in its dtype, and records no gradients. It never compiles again, and may be
    called from several threads.
    """
    if example is None:
        if not isinstance(module, SensorRegressor):
            raise export.TraceError("Only a SensorRegressor compiles without an example input.")
        return Compiled(trace_regressor(module), any_shape=True)
    # On a GPU, a probe that the module refuses can end the process's use of the device.
    is_elsewhere = isinstance(example, Tensor) and not example.is_cpu
    if is_elsewhere and (copy := _on_cpu(module, example)) is not None:
        graph, unflatten = _checked_graph(copy, example.cpu())
        return Compiled(graph.to(example.device), unflatten)
    return Compiled(*_checked_graph(export.snapshot(module), example))


def _checked_graph(
    module: nn.Module, example: Tensor
) -> tuple[Graph, Callable[[list[Any]], Any] | None]:
    exported = export.export(module, example)
    graph, unflatten = export.from_exported(exported.program)
    check_faithful(module, example, exported, graph)
    return graph, unflatten


def _on_cpu(module: nn.Module, example: Tensor) -> nn.Module | None:
    """Returns a snapshot on the CPU, or None if the module runs only on its own device."""
    copy = export.snapshot(module).cpu()
    for names in map(vars, copy.modules()):  # A tensor may be a plain attribute.
        names.update({name: x.cpu() for name, x in names.items() if isinstance(x, Tensor)})
    x = example.detach().to("cpu", copy=True)
    try:
        with torch.no_grad(), export.plain_conditions(x):
            export.snapshot(copy)(x)
    except RuntimeError:  # As for tensors on two devices, or an op with no CPU kernel.
        return None
    return copy


def trace_regressor(model: SensorRegressor) -> Graph:
    """Traces the model with `torch.compile`, or with `torch.export` if it was customised."""
    copy = export.snapshot(model)
    example = next(copy.parameters()).new_zeros(2, model.input.in_features)
    graph = export.trace(copy, example.clone())
    return graph or export.from_exported(export.export(copy, example).program)[0]
