"""Turns the same calls on each chunk of the rows, joined again, into those calls on all the rows.

That is the same computation only if the calls work within each row, which the caller must check.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node, leaves

_SPLITS = "aten.split", "aten.split_with_sizes"


def join_row_chunks(graph: Graph) -> Graph:
    """Returns the graph with each cat([f(chunk) for chunk in chunks of x]) replaced by f(x)."""
    calls: list[Node] = []
    new: dict[Node, Node] = {}

    def renewed(call: Node, nodes: dict[Node, Node]) -> Node:
        calls.append(call.mapped(lambda x: nodes.get(x, x) if isinstance(x, Node) else x))
        return calls[-1]

    for call in graph.calls:
        twins = _twins(*call.arguments()) if call.name == "aten.cat" and call.shape else None
        if not twins:
            new[call] = renewed(call, new)
            continue
        joined = dict(new)
        for first in filter(twins.__contains__, graph.calls):
            if whole := _whole(twins[first]):
                joined[first] = new.get(whole, whole)
            else:
                joined[first] = renewed(replace(first, shape=_shape(twins[first])), joined)
        new[call] = joined[call.args[0][0]]
    return Graph(graph.inputs, calls, [new.get(y, y) for y in graph.outputs]).pruned()


def _twins(parts: list[Any], dim: int) -> dict[Node, list[Node]] | None:
    """Pairs the calls behind the first part with those behind the others, if all are alike."""
    if len(parts) < 2 or not all(isinstance(part, Node) and part.shape for part in parts):
        return None
    twins, waiting = dict[Node, list[Node]](), [parts] if _shape(parts)[dim] is None else []
    while waiting:
        group = waiting.pop()
        first = group[0]
        if all(_equal(first, other) for other in group):
            if isinstance(first, Node) and None in (first.shape or ()):
                return None  # Each chunk is combined with all the rows.
        elif not all(isinstance(node, Node) and node.op for node in group):
            return None
        elif first in twins:
            if twins[first] != group:
                return None
        else:
            twins[first] = group
            if not _whole(group):
                arguments = [list(leaves(node.arguments())) for node in group]
                if len({(node.op, len(a)) for node, a in zip(group, arguments, strict=True)}) > 1:
                    return None
                waiting += map(list, zip(*arguments, strict=True))
    return twins


def _whole(group: list[Node]) -> Any:
    """Returns the tensor of which these are all the chunks of rows, in order, or else None."""
    parent = group[0].args[0] if group[0].args else None
    if not isinstance(parent, Node) or any(node.args[:1] != (parent,) for node in group):
        return None
    if parent.name in _SPLITS:
        x, sizes, dim = parent.arguments()
        numbers = [node.args[1] for node in group if node.op is operator.getitem]
        count = len(sizes) if isinstance(sizes, list) else len(group)
        return x if numbers == [*range(count)] and x.shape[dim] is None else None
    if any(node.name != "aten.slice" for node in group) or not parent.shape:
        return None
    _, dims, starts, ends, steps = zip(*(node.arguments() for node in group), strict=True)
    tiled = starts[0] in (0, None) and starts[1:] == ends[:-1] and ends[-1] in (None, 2**63 - 1)
    along_rows = len(set(dims)) == 1 and parent.shape[dims[0]] is None
    return parent if tiled and along_rows and set(steps) == {1} else None


def _shape(group: list[Node]) -> Any:
    sizes = zip(*(node.shape or () for node in group), strict=False)
    return group[0].shape and tuple(each[0] if len(set(each)) == 1 else None for each in sizes)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or torch.equal(first, second)
    return type(first) is type(second) and bool(first == second)
