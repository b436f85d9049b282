"""A compiled function of one batch.

Runs a graph one call at a time. No code is generated from it.
"""

from collections.abc import Callable
from math import prod
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload

from sensorserve.compiler.graph import Graph, Node, leaves, map_leaves
from sensorserve.compiler.passes.fuse import lower
from sensorserve.compiler.passes.library_calls import op_name, to_own_product
from sensorserve.compiler.runtime.program_call import ProgramCall

_Values = dict[Node, Any]
_BINDINGS = {
    "aten.cat.default": torch.cat,
    "aten.constant_pad_nd.default": torch.constant_pad_nd,
    "aten.mean.dim": torch.mean,
    "aten.permute.default": torch.permute,
    "aten.reshape.default": torch.reshape,
    "aten.select.int": torch.select,
    "aten.squeeze.dim": torch.squeeze,
    "aten.sym_size.int": Tensor.size,
    "aten.transpose.int": torch.transpose,
    "aten.unsqueeze.default": torch.unsqueeze,
}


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


class Interpreter:
    def __init__(self, graph: Graph, wrap: Callable[[Node], Any] | None = None) -> None:
        """`wrap` returns what to call in the place of a node's op."""
        self._graph = graph
        last_reader = {source: call for call in graph.calls for source in call.sources()}
        for output in leaves(graph.outputs):
            last_reader.pop(output, None)
        self._plan = []
        for call in graph.calls:
            op = (wrap or _quickest)(call)
            places = [(i, each) for i, each in enumerate(call.args) if isinstance(each, Node)]
            nested = len(places) < len(call.sources())
            spent = {source for source in call.sources() if last_reader.get(source) is call}
            self._plan.append((call, op, None if nested else places, tuple(spent)))

    def __call__(self, *inputs: Any) -> list[Any]:
        values: _Values = dict(zip(self._graph.inputs, inputs, strict=True))

        def look_up(leaf: Any) -> Any:
            return values[leaf] if type(leaf) is Node else leaf

        for call, op, places, spent in self._plan:
            if places is None:
                args, kwargs = map_leaves(look_up, call.args), map_leaves(look_up, call.kwargs)
            else:
                args, kwargs = list(call.args), call.kwargs
                for i, source in places:
                    args[i] = values[source]
            values[call] = op(*args, **kwargs)
            for source in spent:
                del values[source]
        # A constant is copied, since the caller may write to what it gets.
        return [y.clone() if isinstance(y, Tensor) else look_up(y) for y in self._graph.outputs]


def _quickest(call: Node) -> Any:
    """Returns the op's own Python binding where it takes the same arguments, at half the cost."""
    if not isinstance(call.op, OpOverload):
        return call.op
    return call.op._op if call.kwargs else _BINDINGS.get(str(call.op), call.op._op)
