"""Recovers a module for any number of rows from its traces for two fixed numbers.

This is for a module whose Python needs the number itself, as `int(x.shape[0])` and `range` do. The
result is a guess, which holds only once it has been compared with the module at other numbers.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from sensorserve.compiler.graph import leaves, map_leaves

aten = torch.ops.aten

FIXED_COUNTS = 2, 3  # Few enough to make one chunk, for a module that works in chunks of rows.

_SPLITS = aten.split, aten.split_with_sizes, aten.chunk, aten.tensor_split


class UnlikeTracesError(Exception):
    """The traces differ in more than their sizes, first at the call that `meta` describes."""

    def __init__(self, meta: dict[str, Any]) -> None:
        self.meta = meta


def for_any_rows(fewer: fx.GraphModule, more: fx.GraphModule) -> fx.GraphModule:
    """Returns `fewer`, with each integer that grows with the rows worked out from the input."""
    graph = fewer.graph
    pairs = dict(zip(graph.nodes, more.graph.nodes, strict=False))
    (x,) = graph.find_nodes(op="placeholder")
    with graph.inserting_after(x):
        rows = graph.call_function(aten.sym_size.int, (x, 0))
    changes = {}
    for node, twin in pairs.items():
        ours, theirs = (list(leaves((n.args, dict(n.kwargs)))) for n in (node, twin))
        if node.op != twin.op or node.target != twin.target or len(ours) != len(theirs):
            raise UnlikeTracesError(twin.meta)
        with graph.inserting_before(node):
            changes[node] = [_merged(*both, pairs, rows) for both in zip(ours, theirs, strict=True)]
        if NotImplemented in changes[node]:
            raise UnlikeTracesError(twin.meta)
    for node, twin in pairs.items():
        merged = iter(changes[node])
        arguments = node.args, dict(node.kwargs)
        node.args, node.kwargs = map_leaves(lambda _: next(merged), arguments)  # noqa: B023
        if node.target is aten.slice.Tensor and _takes_every_row(node, twin):
            node.target, node.args = aten.alias.default, node.args[:1]
    for node in graph.find_nodes(op="get_attr"):
        constant = operator.attrgetter(node.target)
        _merge_constant(node, constant(fewer), constant(more), rows)
    fewer.recompile()
    return fewer


def _merged(first: Any, second: Any, pairs: dict[fx.Node, fx.Node], rows: fx.Node) -> Any:
    if isinstance(first, fx.Node):
        return first if pairs[first] is second else NotImplemented
    if repr(first) == repr(second):
        return first
    if type(first) is not int or type(second) is not int:
        return NotImplemented
    slope, call = second - first, rows.graph.call_function
    size = rows if slope == 1 else call(operator.mul, (rows, slope))
    offset = first - slope * FIXED_COUNTS[0]
    return call(operator.add, (size, offset)) if offset else size


def _merge_constant(node: fx.Node, first: Any, second: Any, rows: fx.Node) -> None:
    """Repeats a constant that has one equal part for each row, such as NumPy's zeros."""
    if not isinstance(first, Tensor) or _same(first, second):
        return
    shapes = zip(first.shape, second.shape, strict=False)
    dims = [dim for dim, sizes in enumerate(shapes) if sizes == FIXED_COUNTS]
    users, graph = list(node.users), node.graph
    if len(dims) != 1 or not all(
        _same(part, first.select(dims[0], 0)) for t in (first, second) for part in t.unbind(dims[0])
    ):
        raise UnlikeTracesError(users[0].meta if users else {})
    repeats = [rows if dim == dims[0] else 1 for dim in range(first.dim())]
    with graph.inserting_before(min(users)):
        part = graph.call_function(aten.narrow.default, (node, dims[0], 0, 1))
        whole = graph.call_function(aten.repeat.default, (part, repeats))
    node.replace_all_uses_with(whole, lambda user: user is not part)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())


def _takes_every_row(node: fx.Node, twin: fx.Node) -> bool:
    return all(n.meta["val"].shape == n.all_input_nodes[0].meta["val"].shape for n in (node, twin))


def drop_whole_chunks(traced: fx.GraphModule) -> None:
    """Removes each split that gives one piece, as a split into chunks of rows does for a few."""
    for node in list(traced.graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _SPLITS and len(node.meta["val"]) == 1:
            for piece in list(node.users):
                piece.replace_all_uses_with(node.args[0])
                traced.graph.erase_node(piece)
            traced.graph.erase_node(node)
    traced.recompile()
