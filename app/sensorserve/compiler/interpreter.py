"""Runs a graph one call at a time. No code is generated from it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from sensorserve.compiler.graph import Graph, Node, leaves, map_leaves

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
