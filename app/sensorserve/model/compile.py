"""Compiles a module once, and calls the compiled graph directly.

The callable that `torch.compile` returns checks its guards on every call, which costs many times
the kernel at one row.
"""

from collections.abc import Callable

from torch import Tensor, nn

from sensorserve.compiler.frontend.export import (
    TraceError,
    check_faithful,
    export,
    from_exported,
    snapshot,
    trace,
)
from sensorserve.compiler.graph import Graph
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.model.regressor import SensorRegressor


def compile_for_inference(
    model: nn.Module, example: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    """Returns a function that gives the module's result for any number of rows like `example`'s.

    A SensorRegressor needs no example. It works on a snapshot of the module in evaluation mode, on
    its device and in its dtype, and records no gradients. It never compiles again, and may be
    called from several threads.
    """
    if example is None:
        if not isinstance(model, SensorRegressor):
            raise TraceError(
                "Only a SensorRegressor can be compiled without an example of its input."
            )
        return Compiled(trace_regressor(model), any_shape=True)
    program = export(snapshot(model), example)
    graph, finish = from_exported(program)
    check_faithful(snapshot(model), example, program, graph)
    return Compiled(graph, finish)


def trace_regressor(model: SensorRegressor) -> Graph:
    copy = snapshot(model)
    example = next(copy.parameters()).new_zeros(2, model.input.in_features)
    return trace(copy, example.clone()) or from_exported(export(copy, example))[0]
