"""A model as a list of calls. Constants lie among the arguments, as tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

Shape = tuple[int | None, ...]  # None is a size that changes from call to call.


@dataclass(eq=False)
class Node:
    """A call, or with no `op` an input. Only a tensor has a `shape`, a `dtype` and a `device`."""

    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: Shape | None = None
    dtype: torch.dtype | None = None
    device: torch.device | None = None

    @property
    def name(self) -> str:
        """Returns a name such as aten.linear, without the overload's."""
        if isinstance(self.op, OpOverload):
            return str(self.op.overloadpacket)
        return str(getattr(self.op, "__name__", self.op))

    def arguments(self) -> list[Any]:
        """Returns every argument in the order of the op's schema, defaults included."""
        if not isinstance(self.op, OpOverload):
            return list(self.args)
        later = self.op._schema.arguments[len(self.args) :]
        return [*self.args, *(self.kwargs.get(each.name, each.default_value) for each in later)]

    def sources(self) -> list["Node"]:
        return [each for each in leaves((self.args, self.kwargs)) if isinstance(each, Node)]

    def mapped(self, change: Callable[[Any], Any]) -> "Node":
        """Returns a copy with `change` applied to each argument, within lists too."""
        return replace(
            self, args=map_leaves(change, self.args), kwargs=map_leaves(change, self.kwargs)
        )

    def becomes(self, op: Any, *args: Any, **kwargs: Any) -> "Node":
        """Returns another call, whose result is like this one's."""
        return replace(self, op=op, args=args, kwargs=kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"op": str(self.op) if isinstance(self.op, OpOverload) else self.op}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state, op=find_op(state["op"]) if type(state["op"]) is str else state["op"]
        )


@dataclass(frozen=True)
class Graph:
    """Each call comes after its sources, and none changes its arguments."""

    inputs: list[Node]
    calls: list[Node]
    outputs: list[Any]

    def rewritten(self, rewrite: Callable[[Node], Any]) -> "Graph":
        """Returns the graph with rewrite(call) in place of each call, less what is then unused.

        The call has its new sources. `rewrite` may return a constant, or a node on new nodes.
        """
        inputs = [replace(node) for node in self.inputs]
        new: dict[Node, Any] = dict(zip(self.inputs, inputs, strict=True))
        calls: dict[Node, None] = {}

        def renew(leaf: Any) -> Any:
            return new[leaf] if isinstance(leaf, Node) else leaf

        def keep(leaf: Any) -> None:
            if isinstance(leaf, Node) and leaf.op is not None and leaf not in calls:
                for source in leaf.sources():
                    keep(source)
                calls[leaf] = None

        for call in self.calls:
            new[call] = rewrite(call.mapped(renew))
            keep(new[call])
        return Graph(inputs, list(calls), map_leaves(renew, self.outputs)).pruned()

    def pruned(self) -> "Graph":
        """Returns the graph without the calls that neither an output nor an assertion needs."""
        needed = {each for each in leaves(self.outputs) if isinstance(each, Node)}
        needed.update(call for call in self.calls if call.name == "aten._assert_async")
        for call in reversed(self.calls):
            if call in needed:
                needed.update(call.sources())
        return replace(self, calls=[call for call in self.calls if call in needed])

    def to(self, device: torch.device | str) -> "Graph":
        place = torch.device(device)

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.to(place)
            return place if isinstance(leaf, torch.device) else leaf

        graph = self.rewritten(lambda call: call.mapped(move))
        for node in (*graph.inputs, *graph.calls):
            node.device = node.device and place
        return graph


def find_op(name: str) -> OpOverload:
    """Returns the op with a name such as aten.add.Tensor."""
    namespace, packet, overload = name.split(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not isinstance(op, OpOverload):
        raise AttributeError(name)
    return op


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [map_leaves(change, each) for each in value]
    if isinstance(value, tuple):
        return tuple([map_leaves(change, each) for each in value])
    if isinstance(value, dict):
        return {key: map_leaves(change, each) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves(change, (value.start, value.stop, value.step)))
    return change(value)
