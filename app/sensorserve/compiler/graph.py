"""Represents a model as a list of calls, with its constants among their arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sensorserve.torch_internals import OpOverload, schema_of

Shape = tuple[int | None, ...]  # None is a size that changes from call to call.
ASSERTIONS = "aten._assert_async", "aten._assert_scalar"


@dataclass(eq=False)
class Node:
    """Stands for a call, or with no `op` an input. Only a tensor has a shape, dtype and device."""

    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: Shape | None = None
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    origin: str | None = None  # The user's line or layer that made the call. No file stores it.

    @property
    def name(self) -> str:
        """The op's name without its overload, such as aten.linear."""
        if isinstance(self.op, OpOverload):
            return str(self.op.overloadpacket)
        return str(getattr(self.op, "__name__", self.op))

    def arguments(self) -> list[Any]:
        """Returns every argument in the order of the op's schema, defaults included."""
        if not isinstance(self.op, OpOverload):
            return list(self.args)
        later = schema_of(self.op).arguments[len(self.args) :]
        return [*self.args, *(self.kwargs.get(arg.name, arg.default_value) for arg in later)]

    def sources(self) -> list["Node"]:
        """Returns the nodes among the arguments."""
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Node)]

    def mapped(self, change: Callable[[Any], Any]) -> "Node":
        """Returns a copy with `change` applied to each argument, within lists too."""
        args, kwargs = map_leaves(change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def becomes(self, op: Any, *args: Any, **kwargs: Any) -> "Node":
        """Returns a different call whose result has this one's shape, dtype, device and origin."""
        return replace(self, op=op, args=args, kwargs=kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"op": str(self.op) if isinstance(self.op, OpOverload) else self.op}

    def __setstate__(self, state: dict[str, Any]) -> None:
        op = state["op"]
        vars(self).update(state, op=find_op(op) if type(op) is str else op)


@dataclass(frozen=True)
class Graph:
    """Lists a model's calls in topological order. No call changes its arguments."""

    inputs: list[Node]
    calls: list[Node]
    outputs: list[Any]

    @staticmethod
    def leading_to(output: Node, x: Node) -> "Graph":
        """Returns the graph of the calls that give this output from the one input."""
        calls: dict[Node, None] = {}
        _add_with_sources(calls, output, None)
        return Graph([x], list(calls), [output])

    def rewritten(self, rewrite: Callable[[Node], Any]) -> "Graph":
        """Returns the graph with rewrite(call) in place of each call, and dead calls removed.

        The call's sources are already rewritten. `rewrite` may return a constant or a new subgraph.
        """
        inputs = [replace(node) for node in self.inputs]
        new: dict[Node, Any] = dict(zip(self.inputs, inputs, strict=True))
        calls: dict[Node, None] = {}

        def renew(leaf: Any) -> Any:
            return new[leaf] if isinstance(leaf, Node) else leaf

        for call in self.calls:
            new[call] = rewrite(call.mapped(renew))
            _add_with_sources(calls, new[call], call.origin)
        return Graph(inputs, list(calls), map_leaves(renew, self.outputs)).pruned()

    def pruned(self) -> "Graph":
        """Returns the graph without the calls that neither an output nor an assertion needs."""
        needed = {leaf for leaf in leaves(self.outputs) if isinstance(leaf, Node)}
        needed.update(call for call in self.calls if call.name in ASSERTIONS)
        for call in reversed(self.calls):
            if call in needed:
                needed.update(call.sources())
        return replace(self, calls=[call for call in self.calls if call in needed])

    def to(self, device: torch.device | str) -> "Graph":
        """Returns a copy whose constants and results are on this device."""
        target = torch.empty(0, device=device).device  # With its index, as a tensor's device has.

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.to(target)
            return target if isinstance(leaf, torch.device) else leaf

        graph = self.rewritten(lambda call: call.mapped(move))
        for node in (*graph.inputs, *graph.calls):
            node.device = node.device and target
        return graph


def _add_with_sources(calls: dict[Node, None], leaf: Any, origin: str | None) -> None:
    """Adds a call after those that it needs. As a closure, its cycle would keep weights alive."""
    if isinstance(leaf, Node) and leaf.op is not None and leaf not in calls:
        for source in leaf.sources():
            _add_with_sources(calls, source, origin)
        leaf.origin = leaf.origin or origin
        calls[leaf] = None


def find_op(name: str) -> OpOverload:
    """Returns the op with a name such as aten.add.Tensor."""
    namespace, packet, overload = name.split(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not isinstance(op, OpOverload):
        raise AttributeError(name)
    return op


def leaves(value: Any) -> Iterator[Any]:
    """Yields the values inside nested lists, tuples, dicts and slices."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Returns the same nested structure, with `change` applied to each leaf."""
    if isinstance(value, list):
        return [map_leaves(change, item) for item in value]
    if isinstance(value, tuple):
        return tuple([map_leaves(change, item) for item in value])
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves(change, (value.start, value.stop, value.step)))
    return change(value)
