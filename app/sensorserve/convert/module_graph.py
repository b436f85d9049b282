"""Traces a module of one tensor into a graph of the ops that a model file may call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sensorserve.compiler.frontend.export import check_faithful, export, from_exported, snapshot
from sensorserve.compiler.graph import Graph, Node
from sensorserve.compiler.passes.guards import lasting_calls
from sensorserve.compiler.passes.simplify import simplify
from sensorserve.model.format.allowed_ops import is_allowed
from sensorserve.model.format.row_independence import with_rows_apart
from sensorserve.ops.plugins import plugin_of


class RandomOpError(ValueError):
    """A graph calls a random op, as dropout does in training mode."""


def graph_of(module: nn.Module, example: Tensor) -> Graph:
    """Returns the module's graph for any number of rows, or raises ValueError or TraceError."""
    program = export(snapshot(module), example)
    graph = allowed_graph(program)
    check_faithful(snapshot(module), example, program, graph)
    return graph


def allowed_graph(
    program: "torch.export.ExportedProgram", of_one_matrix: Callable[[Graph], Graph] = lambda g: g
) -> Graph:
    """Returns the graph, decomposing each op that a model file may not call.

    `of_one_matrix` makes a graph of several tensors take one and give one.
    """
    decompositions: dict[Any, Any] = {}
    while True:
        graph = of_one_matrix(from_exported(program, dict(decompositions))[0])
        if not isinstance(graph.outputs[0], Node):
            raise ValueError("its results must be computed from its inputs")
        graph = simplify(graph)
        ops = {call.op for call in lasting_calls(graph)}
        disallowed = {op for op in ops if not is_allowed(op) and not plugin_of(op)}
        if not disallowed:
            return with_rows_apart(graph)
        known = torch.export.default_decompositions()
        new = {op: known[op] for op in disallowed if op in known and op not in decompositions}
        if not new:
            raise _refusal(min(disallowed, key=str))
        decompositions |= new


def _refusal(op: Any) -> ValueError:
    name = str(op) if hasattr(op, "namespace") else getattr(op, "__name__", str(op))
    cause = f"it calls {name}, which"
    if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
        return RandomOpError(f"{cause} is random. Dropout must be off in evaluation mode")
    if getattr(op, "namespace", "aten") not in ("aten", "sensorserve", "higher_order"):
        return ValueError(f"{cause} no plug-in has given to sensorserve.ops.register")
    return ValueError(f"{cause} is not among the ops that a model file may call")
