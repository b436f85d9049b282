"""Runs a Graph call by call, as it is or after fusing it. No code is generated."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sensorserve import extension
from sensorserve.compiler.graph import Graph, Node, leaves, map_leaves
from sensorserve.compiler.lowering.fuse import lower
from sensorserve.compiler.passes.library_calls import op_name, to_own_product
from sensorserve.compiler.plan_call import PlanCall, wrong_shape
from sensorserve.torch_internals import OpOverload, any_autocast_enabled, unwrap_op

_PYTHON_BINDINGS = {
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
    """Runs a graph's calls in order, and frees each result after its last use.

    `op_for(call)` returns what to call in the place of a node's op.
    """

    def __init__(self, graph: Graph, op_for: Callable[[Node], Any] | None = None) -> None:
        self._graph = graph
        last_reader = {source: call for call in graph.calls for source in call.sources()}
        for output in leaves(graph.outputs):
            last_reader.pop(output, None)
        self._calls = []
        for call in graph.calls:
            op = (op_for or _fastest_callable)(call)
            positions = [(i, arg) for i, arg in enumerate(call.args) if isinstance(arg, Node)]
            nested = len(positions) < len(call.sources())
            dead = {source for source in call.sources() if last_reader.get(source) is call}
            self._calls.append((call, op, None if nested else positions, tuple(dead)))

    def __call__(self, *inputs: Any) -> list[Any]:
        """Returns the graph's outputs for these inputs."""
        values = dict(zip(self._graph.inputs, inputs, strict=True))

        def look_up(leaf: Any) -> Any:
            return values[leaf] if type(leaf) is Node else leaf

        for call, op, positions, dead in self._calls:
            if positions is None:
                args, kwargs = map_leaves(look_up, call.args), map_leaves(look_up, call.kwargs)
            else:
                args, kwargs = list(call.args), call.kwargs
                for i, source in positions:
                    args[i] = values[source]
            values[call] = op(*args, **kwargs)
            for source in dead:
                del values[source]
        # A constant is copied, since the caller may write to what it gets.
        return [y.clone() if isinstance(y, Tensor) else look_up(y) for y in self._graph.outputs]


class Compiled:
    """Fuses a graph of one input, and runs it without gradients. It is thread-safe.

    `unflatten` turns the graph's list of outputs into the result. By default that is the first.
    Unless `any_shape`, x must have the traced shape in all but its first dimension.
    With `own_products`, our `bmm` and `attention` run wherever they can. Without
    `sequence_layers`, convolutions, recurrent layers and attention are left to PyTorch.
    """

    def __init__(
        self,
        graph: Graph,
        unflatten: Callable[[list[Any]], Any] | None = None,
        any_shape: bool = False,
        own_products: bool = False,
        sequence_layers: bool = True,
    ) -> None:
        self._arguments = graph, unflatten, any_shape, own_products, sequence_layers
        self.graph = lower(graph, sequence_layers and _has_kernels(graph.inputs[0].device))
        if own_products:
            self.graph = self.graph.rewritten(to_own_product)
        (x,) = self.graph.inputs
        self._row_shape = None if any_shape or x.shape is None else x.shape[1:]
        # It is set if the whole graph is one plan, and then takes x as it is.
        self.plan = None if unflatten else _whole_plan(self.graph)
        self._interpreter, self._unflatten = Interpreter(self.graph), unflatten

    def __call__(self, x: Tensor) -> Any:
        """Returns the result for a batch of any number of rows."""
        plan = self.plan
        # It takes only tensors like one that has passed the checks below.
        if plan is not None and not is_dynamo_compiling() and (y := plan.direct(x)) is not None:
            return y
        if self._row_shape is not None and x.shape[1:] != self._row_shape:
            raise wrong_shape(x, self._row_shape)
        if plan is not None:
            return plan(x)
        x = x.detach() if x.requires_grad else x
        if any_autocast_enabled():
            with torch.autocast(x.device.type, enabled=False):
                outputs = self._interpreter(x)
        else:
            outputs = self._interpreter(x)
        return self._unflatten(outputs) if self._unflatten else outputs[0]

    @property
    def ops(self) -> list[str]:
        """The name of each call's op, except for size arithmetic and picking from a tuple."""
        calls = (c for c in self.graph.calls if getattr(c.op, "__module__", "") != "_operator")
        return [name for name in map(op_name, calls) if "aten.sym_" not in name]

    @property
    def diagnosed_ops(self) -> list[str]:
        """Each op that it calls, and each of its plans' steps that has checks of its own."""
        has_trees = any(isinstance(c.op, PlanCall) and c.op.has_trees for c in self.graph.calls)
        return [*dict.fromkeys(self.ops + ["tree_ensemble"] * has_trees)]

    @property
    def values_per_row(self) -> int:
        """The approximate number of values for each row in the graph's largest tensor."""
        shapes = (node.shape or () for node in (*self.graph.inputs, *self.graph.calls))
        return max(prod(size or 1 for size in shape) for shape in shapes if None in shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, self._arguments


def _fastest_callable(call: Node) -> Any:
    """Returns the op's own Python binding where it takes the same arguments, at half the cost."""
    if not isinstance(call.op, OpOverload):
        return call.op
    binding = None if call.kwargs else _PYTHON_BINDINGS.get(str(call.op))
    return binding or unwrap_op(call.op)


def _has_kernels(device: torch.device | None) -> bool:
    """Without them a plan runs its reference, which is far slower than PyTorch's own layers."""
    kind: Any = device.type if device else "cpu"
    return kind in ("cpu", "cuda") and extension.load(kind).path is not None


def _whole_plan(graph: Graph) -> PlanCall | None:
    """Returns the graph's one call, if that is a plan."""
    is_one_call = len(graph.calls) == 1 and graph.outputs == graph.calls
    return op if is_one_call and isinstance(op := graph.calls[0].op, PlanCall) else None
