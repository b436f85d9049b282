"""A compiled function of one batch."""

from collections.abc import Callable
from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node
from sensorserve.compiler.interpreter import Interpreter
from sensorserve.compiler.library_calls import op_name, to_own_product
from sensorserve.compiler.lower import lower
from sensorserve.compiler.program_call import ProgramCall


def _is_flat_window(call: Node, x: Node) -> bool:
    """Returns whether the call only views each window of x as one row."""
    is_view = call.op is torch.reshape and call.args[0] is x
    return (
        is_view
        and len(x.shape or ()) == 3
        and len(call.shape or ()) == 2
        and (None not in cast(Any, x.shape)[1:] and call.args[1][1] == prod(cast(Any, x.shape)[1:]))
    )


class Compiled:
    """Runs a graph of one input, without gradients. Several threads may call it at once.

    `finish` turns the graph's list of outputs into the result; by default that is its one tensor.
    Unless `any_shape`, x must have the traced shape in all but its first dimension.
    With `own_products`, our `bmm` and `attention` run wherever they can.
    """

    def __init__(
        self,
        graph: Graph,
        finish: Callable[[list[Any]], Any] | None = None,
        any_shape: bool = False,
        own_products: bool = False,
    ) -> None:
        self._arguments, self.graph = (graph, finish, any_shape, own_products), lower(graph)
        if own_products:
            self.graph = self.graph.rewritten(to_own_product)
        (x,), calls = self.graph.inputs, self.graph.calls
        self._row_shape = None if any_shape or x.shape is None else x.shape[1:]
        self.program: ProgramCall | None = None  # If that is all there is to it.
        own = calls[1:] if calls[1:] and _is_flat_window(calls[0], x) else calls
        if len(own) == 1 and self.graph.outputs == own and finish is None:
            self.program = own[0].op if isinstance(own[0].op, ProgramCall) else None
        self._interpreter, self._finish = Interpreter(self.graph), finish
        # A program checks the width itself, so a matrix can go straight to it.
        on_rows = len(x.shape or ()) == 2
        self._on_matrix = self.program.__call__ if self.program and on_rows else None

    def __call__(self, x: Tensor) -> Any:
        if self._on_matrix and x.dim() == 2:
            return self._on_matrix(x)
        if self._row_shape is not None and x.shape[1:] != self._row_shape:
            sizes = "".join(f", {size}" for size in self._row_shape)
            raise RuntimeError(f"x must have shape [rows{sizes}], not {list(x.shape)}")
        x = x.detach() if x.requires_grad else x
        if torch._C._is_any_autocast_enabled():
            with torch.autocast(x.device.type, enabled=False):
                outputs = self._interpreter(x)
        else:
            outputs = self._interpreter(x)
        return self._finish(outputs) if self._finish else outputs[0]

    @property
    def ops(self) -> list[str]:
        """Names the op of each call, but for those that only work out a size or pick a result."""
        if self.program:
            return [op_name(self.graph.calls[-1])]
        names = map(op_name, self.graph.calls)
        return [
            name
            for name, call in zip(names, self.graph.calls, strict=True)
            if getattr(call.op, "__module__", "") != "_operator" and "aten.sym_" not in name
        ]

    @property
    def values_per_row(self) -> int:
        """About how large its largest tensor is, for each row."""
        shapes = (node.shape or () for node in (*self.graph.inputs, *self.graph.calls))
        return max(prod(size or 1 for size in shape) for shape in shapes if None in shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, self._arguments
